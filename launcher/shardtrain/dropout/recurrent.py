"""Dropout between the layers of torch's recurrent modules, which their kernels would draw themselves."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map_only

from shardtrain.core.compiling import uncompiled
from shardtrain.core.parameters import wrap_forward
from shardtrain.dropout.guessing import dropped_rows
from shardtrain.dropout.scope import Scope, current


def run_layer_by_layer(model: nn.Module) -> None:
    for rnn in model.modules():
        if isinstance(rnn, nn.RNNBase) and type(rnn) in (nn.LSTM, nn.GRU, nn.RNN) and rnn.dropout:
            layers = [_one_layer(rnn, number) for number in range(rnn.num_layers)]
            wrap_forward(rnn, partial(partial, _forward, rnn, layers))


def _one_layer(rnn: Any, number: int) -> Any:
    """It shares the parameters of that layer."""
    own = {nn.LSTM: ["proj_size"], nn.RNN: ["nonlinearity"]}.get(type(rnn), [])
    options = {key: getattr(rnn, key) for key in ("bias", "batch_first", "bidirectional", *own)}
    width = rnn.get_parameter(f"weight_ih_l{number}").size(1)
    layer = type(rnn)(width, rnn.hidden_size, device="meta", **options)
    # On a GPU this would move the weights out of their buckets.
    layer.flatten_parameters = lambda: None
    for name, _ in list(layer.named_parameters()):
        setattr(layer, name, rnn.get_parameter(name.replace("_l0", f"_l{number}")))
    return layer


@uncompiled
def _forward(
    rnn: Any, layers: Sequence[nn.Module], whole: Callable[..., Any], input: Any, hx: Any = None
) -> Any:
    if (scope := current()) is None or not rnn.training:
        return whole(input, hx)
    states, directions = [], 1 + rnn.bidirectional
    for number, layer in enumerate(layers):
        own = slice(number * directions, (number + 1) * directions)
        input = _dropped(scope, input, rnn) if number else input
        input, state = layer(input, tree_map_only(torch.Tensor, itemgetter(own), hx))
        states.append(state)
    is_lstm = isinstance(rnn, nn.LSTM)
    return input, tuple(map(torch.cat, zip(*states, strict=True))) if is_lstm else torch.cat(states)


def _dropped(scope: Scope, x: Any, rnn: Any) -> Any:
    if isinstance(x, PackedSequence):
        rows, lengths = pad_packed_sequence(x, batch_first=True)
        rows = dropped_rows(scope, rows, rnn.dropout, 0)
        if x.sorted_indices is not None:
            rows, lengths = rows[x.sorted_indices], lengths[x.sorted_indices.cpu()]
        return x._replace(data=pack_padded_sequence(rows, lengths, batch_first=True).data)
    dim = 0 if rnn.batch_first else 1
    return dropped_rows(scope, x.transpose(0, dim), rnn.dropout, 0).transpose(0, dim)
