"""Matrix products on a CPU, a dense fp32 tile at a time."""

import torch

from shardtrain.core import scratch

# This size is for each thread. Such a tile is still in cache when it is used.
_TILE_ELEMENTS = 2**20
# A thinner tile would spend its time re-reading the operand that all tiles share.
_THINNEST = 512
# MKL loses a third of its speed when the rows of its result do not begin on cache lines.
_ALIGNMENT = 64


def tiled_product(
    bias: torch.Tensor | None,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """beta × bias + alpha × a @ b, in tiles along the longest of the three dims."""
    (height, depth), width = a.shape, b.size(1)
    # The result does not come from the scratch pool, which would keep the logits' memory all through the
    # backward pass.
    result = a.new_empty(height, width) if out is None else out
    if result.shape != (height, width):
        result.resize_(height, width)
    added = None if bias is None or beta == 0 else bias.expand(height, width)

    def finish(index: tuple[slice, ...], total: torch.Tensor) -> None:
        if alpha != 1:
            total *= alpha
        result[index] = total if added is None else total.add_(added[index], alpha=beta)

    _, middle, longest = sorted((height, depth, width))
    step = max(_TILE_ELEMENTS * torch.get_num_threads() // max(middle, 1), _THINNEST)
    step += -step % _ALIGNMENT
    tiles = [slice(start, start + step) for start in range(0, longest, step)]
    if len(tiles) <= 1:
        finish((), _times(_float(a), _float(b)))
    elif longest == height:
        wide = _float(b)
        for tile in tiles:
            finish((tile,), _times(_float(a[tile]), wide))
    elif longest == width:
        wide = _float(a)
        for tile in tiles:
            finish((slice(None), tile), _times(wide, _float(b[:, tile])))
    else:
        total = scratch.empty([height, width], torch.float32, a.device).zero_()
        for tile in tiles:
            total.addmm_(_float(a[:, tile]), _float(b[tile]))
        finish((), total)
    return result


def _times(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.mm(a, b, out=scratch.empty([len(a), b.size(1)], a.dtype, a.device))


def _float(matrix: torch.Tensor) -> torch.Tensor:
    """Widens along whichever dim is dense, so that a transposed operand is not reordered."""
    if matrix.dtype == torch.float32:
        return matrix
    if matrix.stride(0) == 1 and matrix.stride(1) != 1:
        return _float(matrix.T).T
    return scratch.empty(matrix.shape, torch.float32, matrix.device).copy_(matrix)
