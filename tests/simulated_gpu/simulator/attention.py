"""torch's variable-length attention kernels, which exist only for CUDA, with the checks that they make."""

import torch

from simulated_gpu.simulator import record, streams

_LIBRARY = torch.library.Library("aten", "IMPL")
_HALVES = torch.float16, torch.bfloat16
_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = 1, 2


def _weights(q, k, bounds, key_bounds, longest, most_keys, scale, window):
    """[H, Q, K] in fp32, and the scale that was used. A document's last query lines up with its last key."""
    places, documents = [], []
    for x, ends, most in (q, bounds, longest), (k, key_bounds, most_keys):
        assert ends.dtype == torch.int32 and ends[0] == 0 and ends[-1] == len(x) and x.stride(-1) == 1
        assert len(ends) == len(bounds) and ends.diff().max() <= most <= len(x)
        documents.append(torch.bucketize(torch.arange(len(x)), ends, right=True))
        places.append(torch.arange(len(x)) - ends[documents[-1]])
    age, scale = places[0][:, None] - places[1], scale or q.size(-1) ** -0.5
    seen = (
        (documents[0][:, None] == documents[1]) & (age >= 0) & (age <= (len(k) if window is None else window))
    )
    return (scale * _by_head(q, q) @ _by_head(k, q).mT).masked_fill(~seen, -torch.inf).softmax(-1), scale


def _by_head(x, q):
    return x.float().repeat_interleave(q.size(1) // x.size(1), 1).transpose(0, 1)


def _forward(name, q, k, v, *extent):
    record.emit("variable_length_attention", name=name, clock=streams.current_stream().snapshot())
    return (_weights(q, k, *extent)[0] @ _by_head(v, q)).transpose(0, 1).contiguous().to(q.dtype)


def _backward(grad, q, k, v, *extent):
    record.emit("attention_backward", clock=streams.current_stream().snapshot())
    (weights, scale), grad = _weights(q, k, *extent), _by_head(grad, q)
    of_weights = grad @ _by_head(v, q).mT
    of_scores = scale * weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    found = of_scores @ _by_head(k, q), of_scores.mT @ _by_head(q, q), weights.mT @ grad
    return tuple(
        each.transpose(0, 1).unflatten(1, (x.size(1), -1)).sum(2).to(x.dtype)
        for each, x in zip(found, (q, k, v), strict=True)
    )


def _flash(q, k, v, *rest, scale=None, window_size_left=None, **others):
    *extent, dropout, causal, _ = rest
    assert q.dtype in _HALVES and q.ndim == 3 and q.size(2) % 8 == 0 and causal and not dropout
    y = _forward("flash", q, k, v, *extent, scale, window_size_left)
    return y, *(torch.zeros(1) for _ in range(4))


def _flash_backward(grad, q, k, v, y, sums, *rest, scale=None, **window):
    return _backward(grad, q, k, v, *rest[:4], scale, window.get("window_size_left"))


def _efficient(
    q, k, v, bias, bounds, key_bounds, longest, most_keys, dropout, mask, keeps_sums=False, scale=None
):
    assert q.size(0) == 1 and q.size(2) == k.size(2) and bias is None and not dropout
    assert mask == _FROM_BOTTOM_RIGHT or (mask == _FROM_TOP_LEFT and q.shape == k.shape)
    y = _forward("efficient", q[0], k[0], v[0], bounds, key_bounds, longest, most_keys, scale, None)[None]
    return y, torch.zeros(int(keeps_sums)), torch.zeros(1), torch.zeros(1), longest, most_keys


def _efficient_backward(grad, q, k, v, bias, y, *rest, scale=None):
    assert rest[4].numel(), "the forward pass must be asked for the log-sum-exp"
    return *(x[None] for x in _backward(grad[0], q[0], k[0], v[0], *rest[:4], scale, None)), None


def install():
    _LIBRARY.impl("_flash_attention_forward", _flash, "CPU")
    _LIBRARY.impl("_flash_attention_backward", _flash_backward, "CPU")
    _LIBRARY.impl("_efficient_attention_forward", _efficient, "CPU")
    _LIBRARY.impl("_efficient_attention_backward", _efficient_backward, "CPU")
    # Dropout is not simulated in these kernels.
    vars(torch.backends.cuda).update(
        can_use_flash_attention=lambda p, debug=False: p.query.dtype in _HALVES and not p.dropout,
        can_use_efficient_attention=lambda p, debug=False: p.query.size(1) == p.key.size(1),
    )
