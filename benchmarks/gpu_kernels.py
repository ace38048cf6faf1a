"""Times each CUDA kernel against a copy of as many bytes. It prints a Markdown row for each."""

import argparse
import math
import statistics
import sys
import time
import traceback
from functools import partial

import torch
import torch.nn.functional as F
from kernels import Contenders, gpt2_shapes, small_shapes, torch_cross_entropy

from shardtrain import ops
from shardtrain.core.errors import Refusal
from shardtrain.ops import nf4

DEVICE = torch.device("cuda")
CYCLES_A_SECOND = 3e9  # More than any GPU's clock.
# Every operand is far larger than the L2 cache. The layers have Llama-3.1-8B's widths.
SIZES = {"tokens": 16384, "width": 4096, "mlp_width": 14336, "head_width": 128, "vocabulary": 151_936}
TINY_SIZES = {"tokens": 4, "width": 64, "mlp_width": 128, "head_width": 16, "vocabulary": 72}


def drawn(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).requires_grad_()


# Each case gives the bytes that it must move, our call, and plain torch's if it has one.


def statistics_of(shapes):
    case = Contenders(shapes, DEVICE)
    return case.flat.nbytes, case.measure, partial(torch.nn.utils.get_total_norm, case.grads, foreach=True)


def update_of(shapes):
    case = Contenders(shapes, DEVICE)
    return 30 * len(case.flat), case.update, case.torch_adamw


def both_passes_of(shapes):
    case = Contenders(shapes, DEVICE)
    return 34 * len(case.flat), case.both, case.torch_step


def cross_entropy(tokens, vocabulary, **_):
    logits = drawn(tokens // 2, vocabulary)
    targets, work = torch.randint(vocabulary, [len(logits)], device=DEVICE), logits.detach().clone()
    weights = torch.ones(len(logits), device=DEVICE)
    ours = partial(ops.softmax_statistics, work, targets, ops.LogitTransform(), weights)
    return 2 * logits.nbytes, ours, partial(torch_cross_entropy, logits, targets)


def dropout(tokens, width, **_):
    x, keys = drawn(tokens, width), torch.arange(tokens, device=DEVICE)
    return 2 * x.nbytes, partial(ops.dropout, x, ops.Mask(keys, 0, 0, 0.1)), partial(F.dropout, x, 0.1)


def dequantization(width, mlp_width, **_):
    shape = 2 * mlp_width, width
    packed = nf4.pack(torch.randint(16, shape, dtype=torch.uint8), torch.rand(shape[0], width // nf4.BLOCK))
    ours = partial(nf4.dequantize, packed.to(DEVICE), width, nf4.BLOCK, torch.bfloat16)
    return packed.nbytes + 2 * math.prod(shape), ours, None


# Each layer gives its inputs, both functions, and how many tensors like the first input its two passes move.


def rms_norm(tokens, width, **_):
    def plain(x, weight):
        return F.rms_norm(x, [width], weight, 1e-5)

    return [drawn(tokens, width), drawn(width)], partial(ops.rms_norm, eps=1e-5), plain, (2, 3)


def add_rms_norm(tokens, width, **_):
    def plain(x, residual, weight):
        return F.rms_norm(total := x + residual, [width], weight, 1e-5), total

    inputs = [drawn(tokens, width), drawn(tokens, width), drawn(width)]
    return inputs, partial(ops.add_rms_norm, eps=1e-5), plain, (4, 4)


def rotary(tokens, width, head_width, **_):
    cos, sin = (drawn(1, tokens, head_width).detach() for _ in range(2))

    def plain(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    heads = drawn(1, tokens, width // head_width, head_width).transpose(1, 2)
    return [heads], lambda x: ops.rotate(x, cos, sin), plain, (2, 2)


def glu(activation, tokens, mlp_width, **_):
    inputs, ours = [drawn(tokens, mlp_width) for _ in range(2)], partial(ops.glu, activation=activation)
    return inputs, ours, lambda gate, up: activation(gate) * up, (3, 5)


def forward_of(layer, sizes):
    inputs, ours, plain, (moved, _) = layer(**sizes)
    return moved * inputs[0].nbytes, partial(ours, *inputs), partial(plain, *inputs)


def backward_of(layer, sizes):
    inputs, ours, plain, (_, moved) = layer(**sizes)

    def backward(outputs):
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        grads = list(map(torch.randn_like, outputs))
        return partial(torch.autograd.grad, outputs, inputs, grads, retain_graph=True)

    return moved * inputs[0].nbytes, backward(ours(*inputs)), backward(plain(*inputs))


def cases(tiny):
    sizes = TINY_SIZES if tiny else SIZES
    for workload, shapes in ("GPT-2 small", gpt2_shapes()), ("2,000 small tensors", small_shapes()):
        shapes = [(8, 8), (5,)] if tiny else shapes
        yield f"Statistics, {workload}", partial(statistics_of, shapes)
        yield f"Update with the fp16 copy, {workload}", partial(update_of, shapes)
        yield f"Both, against torch's five passes, {workload}", partial(both_passes_of, shapes)
    yield "Cross-entropy and its gradient", partial(cross_entropy, **sizes)
    yield "Dropout", partial(dropout, **sizes)
    yield "NF4 to bf16", partial(dequantization, **sizes)
    layers = {"RMSNorm": rms_norm, "RMSNorm with its residual": add_rms_norm, "Rotary positions": rotary}
    layers |= {"SwiGLU": partial(glu, ops.Activation.SILU), "GeGLU": partial(glu, ops.Activation.GELU_TANH)}
    for name, layer in layers.items():
        yield name, partial(forward_of, layer, sizes)
        yield f"{name}, backward", partial(backward_of, layer, sizes)


def with_python(call, repeats):
    """Seconds for one call. The device may wait for Python between short kernels."""
    call()
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return statistics.median(times)


def on_device(call, repeats):
    """The device is kept idle while the host queues every call, so it then runs them with no gaps."""
    idle_cycles, times = int(CYCLES_A_SECOND * repeats * with_python(call, repeats)), []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(idle_cycles)
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(times)


def cells(case, repeats):
    moved, ours, plain = case()
    source = torch.zeros(moved // 8, device=DEVICE)
    copy = on_device(partial(torch.empty_like(source).copy_, source), repeats)
    alone, launched = on_device(ours, repeats), with_python(ours, repeats)
    theirs = f"{1e3 * with_python(plain, repeats):.3g}" if plain else ""
    return f"{1e3 * alone:.3g}", f"{copy / alone:.0%}", f"{1e3 * launched:.3g}", theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose figures mean nothing")
    flags, status = parser.parse_args(), 0
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so there is nothing to measure.")
    try:
        ops.select("fused", [DEVICE])
    except Refusal as refusal:
        sys.exit(str(refusal))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Kernel | On the device, ms | Share of copy bandwidth | With Python, ms | torch's, ms |")
    print("|---|--:|--:|--:|--:|", flush=True)
    for name, case in cases(flags.tiny):
        try:
            row = cells(case, 1 if flags.tiny else 5)
        except Exception:
            traceback.print_exc()
            row, status = ("failed", "", "", ""), 1
        print(f"| {' | '.join([name, *row])} |", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
