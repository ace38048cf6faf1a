"""Dropout in a user's own model is keyed by sample, whether or not the samples have tokens."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from shardtrain.core.batches.batch import TokenCoordinates
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.dropout import Masks
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.dropping_models import Series
from support.ranks import on_ranks
from support.runs import SGD, VOCAB_SIZE, request_for, train_here, write_tokens

CPU = torch.device("cpu")


def own(model, rate=0.3):
    target = f"model._target_=support.dropping_models.{model}"
    return ["model=custom", target, f"+model.rate={rate}", *SGD, "trainer.batch_size=4", "trainer.device=cpu"]


def samples(shape):
    return ["data=custom", "data._target_=support.dropping_models.Samples", f"+data.shape={shape}"]


def drawing(numbers, model=None):
    masks, rows = Masks(0, rows_are_samples=True), torch.tensor(numbers)[:, None]
    masks.name_blocks(model or nn.Module(), None)
    return masks.drawing(TokenCoordinates(rows, 0 * rows, rows), 0, CPU)


def test_layouts_match_one_plain_process_with_dropout_on(tmp_path):
    text = [f"data.path={write_tokens(tmp_path)}", "data.seq_len=4", f"+model.vocab_size={VOCAB_SIZE}"]
    by_one = "parallel.dp=2 trainer.micro_batch_size=1 parallel.zero=3 trainer.recompute=true"
    cases = [
        ("Images", samples("[4,4,4]"), ["parallel.dp=2", by_one.rpartition(" ")[0]]),
        ("Series", samples("[4,4]"), ["parallel.dp=2", by_one]),
        ("Series", [*samples("[4,4]"), "+model.batch_first=true"], [by_one]),
        ("Planned", samples("[3,4]"), ["parallel.tp=2"]),
        ("Text", text, ["parallel.dp=2", by_one]),
    ]
    requests = {}
    for model, data, layouts in cases:
        dropping, plain = (train_here(request_for([*own(model, rate), *data]), 1)[0][0] for rate in (0.3, 0))
        assert dropping.loss != pytest.approx(plain.loss, rel=1e-4), model
        for layout in layouts:
            requests[model, data[-1], layout] = request_for([*own(model), *data, *layout.split()])

    def faults():
        steps = {case: verify_rank((request, 2), Rank(CPU)) for case, request in requests.items()}
        return {
            case: [m for f in found for m in f.mismatches(TOLERANCES["fp32"])]
            for case, found in steps.items()
        }

    assert on_ranks(2, faults)[0] == {case: [] for case in requests}


def test_masks_have_the_rate_differ_along_every_dim_and_ignore_padding():
    with drawing([5, 6, 7, 8]):
        masks = F.dropout(torch.ones(4, 16, 24, 32), 0.25)
    noise = (masks - 1) * 3**0.5
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(noise.mean()) < 0.02
    for other in *(noise.roll(1, dim) for dim in range(4)), noise.roll((1, -1), (1, 2)):
        assert abs((noise * other).mean()) < 0.02
    with drawing([7]):
        assert torch.equal(F.dropout(torch.ones(1, 9, 5, 3), 0.25), masks[2:3, :9, :5, :3])


@pytest.mark.parametrize("name", ["dropout1d", "dropout2d", "dropout3d", "alpha_dropout"])
def test_other_kinds_give_the_values_of_torchs_own(name):
    x = torch.ones(8, 64, *[2] * {"dropout1d": 1, "dropout3d": 3}.get(name, 2))
    with drawing(range(8)):
        ours = getattr(F, name)(x, 0.25, True)
    theirs = getattr(F, name)(x, 0.25, True)
    torch.testing.assert_close(ours.unique(), theirs.unique())
    assert (ours == ours.min()).float().mean() == pytest.approx(0.25, abs=0.06)
    assert ours.flatten(2).std(2).any() == theirs.flatten(2).std(2).any()


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {"proj_size": 2, "bidirectional": True}), (nn.GRU, {}), (nn.RNN, {"nonlinearity": "relu"})],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_one_by_one_are_torchs_own_when_nothing_is_dropped(kind, options):
    theirs, x = kind(3, 5, 3, dropout=1e-12, **options), torch.randn(6, 4, 3)
    ours, state = deepcopy(theirs), theirs(x)[1]
    for inputs in (x,), (pack_padded_sequence(x, [2, 6, 1, 4], enforce_sorted=False), state):
        with drawing(range(4), ours):
            found = ours(*inputs)
        torch.testing.assert_close(tree_leaves(found), tree_leaves(theirs(*inputs)))


def test_compiling_keeps_the_masks():
    model, x, lengths = Series(0.3), torch.randn(3, 4, 4), torch.tensor([4, 2, 3])
    compiled = deepcopy(model)
    compiled.layers[0].forward = torch.compile(compiled.layers[0].forward, backend="aot_eager")
    losses = []
    for each in model, compiled:
        with drawing([0, 1, 2], each):
            losses.append(each(x, lengths))
    torch.testing.assert_close(*losses)


def test_noise_that_cannot_be_keyed_is_announced_and_not_verified(caplog):
    train_here(request_for([*own("Series"), *samples("[4,4]")]), 1)
    assert "cannot be keyed" not in caplog.text
    request = request_for([*own("Noisy"), *samples("[4]")])
    with pytest.raises(Refusal, match="draws random numbers"):
        verify_rank((request, 1), Rank(CPU))
    assert "cannot be keyed by sample" in caplog.text
