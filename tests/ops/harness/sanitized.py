"""Runs kernels under a sanitizer: `python -m ops.harness.sanitized thread|address`, with it preloaded.

After a clean run it breaks a kernel, to show that the sanitizer would have spoken.
"""

import os
import sys

import torch

from ops.harness import cases, layer_cases, product_cases
from ops.harness.shim import HOST, cuda_on_host, running_on
from shardtrain import ops
from shardtrain.ops import compiler
from shardtrain.ops.native import NativeKernels
from shardtrain.ops.selection import host_kernels
from shardtrain.ops.table import CHUNK

CLEAN = "no report so far"
_FAULTS = {
    "thread": ("__syncthreads();", ""),
    "address": ("index + N <= size", "index < size"),
}


def every_kernel():
    """On each dtype: a whole chunk and a tail, aligned and not."""

    def column(dtypes):
        shapes = [(CHUNK + 5, 0), (4099, 0), (0, 0), (4101, 0), (37, 1)]
        return [
            cases.placed(torch.rand(size), HOST, dtypes[i % len(dtypes)], offset)
            for i, (size, offset) in enumerate(shapes)
        ]

    mixed = (torch.float32, torch.float16, torch.float32, torch.bfloat16)
    for p in (1, 2, 3.5, float("inf")):
        cases.assert_measures(column(mixed), p)
    ops.scale_(column(mixed), ops.GradScaling(0.5, 0.2, torch.tensor(0.5)))
    masters, exp_avgs, exp_avg_sqs, slows = (column(mixed[:1]) for _ in range(4))
    grads, weights = column(mixed), column(mixed[::-1])
    ops.adamw_(masters, grads, exp_avgs, exp_avg_sqs, slows=slows, weights=weights, step=1, **cases.ADAM)
    for dtype, width, offset in zip(mixed, (1029, 2051, 7, 1040), (0, 0, 1, 0), strict=True):
        logits = cases.placed(torch.rand(3 * width), HOST, dtype, offset).view(3, width)
        cases.assert_cross_entropy(logits, ops.LogitTransform(), one_pass=True)
        ops.dropout(logits, ops.Mask(torch.arange(3), 1, 2, 0.5))
    cases.nf4_rows_give_their_levels_times_their_scales(HOST)
    layer_cases.norms(HOST, [(1, 1029), (3, 24), (2, 333)])
    layer_cases.gated_activations(HOST)
    layer_cases.rotations(HOST, 3)


def main(sanitizer):
    del os.environ["LD_PRELOAD"]  # not for the compiler
    torch.manual_seed(0)
    flags = ("-O0", "-g1", f"-fsanitize={sanitizer}")
    with cuda_on_host(flags=flags):
        every_kernel()
    if sanitizer == "address":
        compiler._FLAGS += flags
        with running_on(NativeKernels(compiler.load_library())) as native:
            every_kernel()
            for dtype in cases.DTYPES:
                x = cases.placed(torch.rand(CHUNK + 5), HOST, dtype, 1)
                native.gelu(native.gelu(x), x)
            native.quantize_nf4(torch.rand(3, 64))
            if host_kernels(HOST):
                product_cases.check_products(native, range(12))
                product_cases.check_attention(range(3))
    print(CLEAN, file=sys.stderr, flush=True)
    with cuda_on_host(flags=flags, edit=lambda code: code.replace(*_FAULTS[sanitizer])):
        ops.measure([torch.ones(1001)])


if __name__ == "__main__":
    main(sys.argv[1])
