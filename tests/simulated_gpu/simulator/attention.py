"""torch's variable-length attention kernels, which exist only for CUDA, with the checks that they make."""

import torch

from simulated_gpu.simulator import record

_LIBRARY = torch.library.Library("aten", "IMPL")
_HALVES = torch.float16, torch.bfloat16


def _weights(q, k, bounds, longest, scale, window):
    """[H, N, N] in fp32, and the scale that was used."""
    assert bounds.dtype == torch.int32 and bounds[0] == 0 and bounds[-1] == len(q) and q.stride(-1) == 1
    assert bounds.diff().max() <= longest <= len(q)
    places, scale = torch.arange(len(q)), scale or q.size(-1) ** -0.5
    document, age = torch.bucketize(places, bounds, right=True), places[:, None] - places
    seen = (document[:, None] == document) & (age >= 0) & (age <= (len(q) if window is None else window))
    return (scale * _by_head(q, q) @ _by_head(k, q).mT).masked_fill(~seen, -torch.inf).softmax(-1), scale


def _by_head(x, q):
    return x.float().repeat_interleave(q.size(1) // x.size(1), 1).transpose(0, 1)


def _forward(name, q, k, v, *extent):
    record.emit("variable_length_attention", name=name)
    return (_weights(q, k, *extent)[0] @ _by_head(v, q)).transpose(0, 1).contiguous().to(q.dtype)


def _backward(grad, q, k, v, *extent):
    (weights, scale), grad = _weights(q, k, *extent), _by_head(grad, q)
    of_weights = grad @ _by_head(v, q).mT
    of_scores = scale * weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    found = of_scores @ _by_head(k, q), of_scores.mT @ _by_head(q, q), weights.mT @ grad
    return tuple(
        each.transpose(0, 1).unflatten(1, (x.size(1), -1)).sum(2).to(x.dtype)
        for each, x in zip(found, (q, k, v), strict=True)
    )


def _flash(q, k, v, bounds, _, longest, __, dropout, causal, ___, scale=None, window_size_left=None, **rest):
    assert q.dtype in _HALVES and q.ndim == 3 and q.size(2) % 8 == 0 and causal and not dropout
    y = _forward("flash", q, k, v, bounds, longest, scale, window_size_left)
    return y, *(torch.zeros(1) for _ in range(4))


def _flash_backward(grad, q, k, v, y, sums, bounds, _, longest, *rest, scale=None, **window):
    return _backward(grad, q, k, v, bounds, longest, scale, window.get("window_size_left"))


def _efficient(q, k, v, bias, bounds, _, longest, __, dropout, mask, keeps_sums=False, scale=None):
    assert q.size(0) == 1 and q.size(2) == k.size(2) and bias is None and mask == 1 and not dropout
    y = _forward("efficient", q[0], k[0], v[0], bounds, longest, scale, None)[None]
    return y, torch.zeros(int(keeps_sums)), torch.zeros(1), torch.zeros(1), longest, longest


def _efficient_backward(grad, q, k, v, bias, y, bounds, _, longest, __, sums, *rest, scale=None):
    assert sums.numel(), "the forward pass must be asked for the log-sum-exp"
    return *(x[None] for x in _backward(grad[0], q[0], k[0], v[0], bounds, longest, scale, None)), None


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
