"""Times the host's fused passes beside their baselines, and prints Markdown tables.

Contenders take turns on the same tensors. A time is the median over the rounds, and a ratio is the
median of the rounds' ratios, so that a drift in the machine's speed cancels.
"""

import argparse
import contextlib
import logging
import math
import platform
import random
import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch

from shardtrain import ops
from shardtrain.core.errors import Refusal
from shardtrain.ops.compiler import instruction_set

LR, BETAS, EPS, DECAY = 1e-4, (0.9, 0.95), 1e-8, 0.1


def gpt2_shapes(width=768):
    norm = [(width,), (width,)]
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = norm * 2 + linears + [shape[:1] for shape in linears]
    return [(50257, width), (1024, width), *block * 12, *norm]


def small_shapes():
    sizes = random.Random(0)
    return [(sizes.randint(64, 8192),) for _ in range(2000)]


WORKLOADS = {"GPT-2 small": gpt2_shapes(), "2,000 small": small_shapes()}


class Contenders:
    """One set of tensors, as views into flat buffers like the trainer's, and each way to step them."""

    def __init__(self, shapes, device):
        sizes = [math.prod(shape) for shape in shapes]

        def views(flat):
            return [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]

        self.flat = torch.randn(sum(sizes), device=device).mul_(1e-3)
        self.grads, self.masters = views(self.flat), views(self.flat * 20)
        self.exp_avgs, self.exp_avg_sqs = views(self.flat.clone()), views(self.flat.square())
        self.weights = views(self.flat.half())
        self.steps = [torch.full((), 100.0, device=device) for _ in shapes]
        self.one, self.found_inf = torch.ones((), device=device), torch.zeros((), device=device)
        for master, grad in zip(self.masters, self.grads, strict=True):
            master.grad = grad

    def read(self):
        self.flat.sum()

    def read_each(self):
        for grad in self.grads:
            grad.sum()

    def measure(self):
        return ops.measure(self.grads, scaling=ops.GradScaling(0.5))

    def update(self, clip=0.9):
        ops.adamw_(
            self.masters, self.grads, self.exp_avgs, self.exp_avg_sqs, weights=self.weights,
            lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY, step=100,
            scaling=ops.GradScaling(0.5, clip=clip),
        )  # fmt: skip

    def both(self):
        self.update(ops.clip_factor(self.measure()[0], 1.0))

    def torch_adamw(self):
        """The kernel behind AdamW(fused=True), spared the optimizer's Python."""
        torch._fused_adamw_(
            self.masters, self.grads, self.exp_avgs, self.exp_avg_sqs, [], self.steps,
            lr=LR, beta1=BETAS[0], beta2=BETAS[1], eps=EPS, weight_decay=DECAY, amsgrad=False, maximize=False,
        )  # fmt: skip

    def torch_step(self):
        # A scale of 1 costs the same as any other, and keeps the gradients from shrinking round by round.
        torch._amp_foreach_non_finite_check_and_unscale_(self.grads, self.found_inf, self.one)
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0, foreach=True)
        torch.stack([grad.count_nonzero() for grad in self.grads]).sum()
        self.torch_adamw()
        torch._foreach_copy_(self.weights, self.masters)

    def passes(self):
        return {
            "Statistics": self.measure,
            "Update with fp16 copy": self.update,
            "Both passes": self.both,
            "torch's five passes": self.torch_step,
            "torch's fused AdamW": self.torch_adamw,
        }

    def deepspeed_step(self, cpu_adam):
        with contextlib.redirect_stdout(sys.stderr):
            optimizer = cpu_adam(self.masters, lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY)
        for master, exp_avg, exp_avg_sq in zip(self.masters, self.exp_avgs, self.exp_avg_sqs, strict=True):
            optimizer.state[master] = {"step": 100, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        return optimizer.step


def race(contenders, seconds):
    """Seconds per call for each contender, round by round, in an order that changes."""
    order, shuffler = list(contenders), random.Random(0)
    times = {name: [] for name in order}
    deadline = time.perf_counter() + seconds
    while len(times[order[0]]) < 6 or time.perf_counter() < deadline:
        shuffler.shuffle(order)
        for name in order:
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
    return {name: rounds[1:] for name, rounds in times.items()}  # the first warms up


def ratio(times, numerator, denominator):
    return statistics.median(a / b for a, b in zip(times[numerator], times[denominator], strict=True))


def milliseconds(name):
    return lambda times: f"{1e3 * statistics.median(times[name]):.4g}"


def against(numerator, denominator):
    return lambda times: f"{ratio(times, numerator, denominator):.2f}"


def print_table(results, rows):
    print("", " | ".join(["|", *results]) + " |", "|---" * (len(results) + 1) + "|", sep="\n")
    for label, cell in rows.items():
        print("| " + " | ".join([label, *map(cell, results.values())]) + " |")
    print(flush=True)


def find_cpu_adam():
    try:
        with contextlib.redirect_stdout(sys.stderr):
            from deepspeed.ops.adam import DeepSpeedCPUAdam
    except ImportError:
        return None
    return DeepSpeedCPUAdam


def processor():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def on_host(seconds):
    device, cpu_adam, results = torch.device("cpu"), find_cpu_adam(), {}
    ops.select("fused", [device])
    all_threads = torch.get_num_threads()
    for workload, shapes in WORKLOADS.items():
        case = Contenders(shapes, device)
        contenders = {
            "Read as one flat buffer": case.read,
            "Read tensor by tensor": case.read_each,
            **case.passes(),
            **({"DeepSpeed's CPUAdam": case.deepspeed_step(cpu_adam)} if cpu_adam else {}),
        }
        for threads in sorted({1, all_threads}):
            torch.set_num_threads(threads)
            results[f"{workload}, {threads} thread{'s' * (threads > 1)}"] = race(contenders, seconds)
    read, read_each, measure, update, both, theirs, *baselines = contenders
    rows = {f"{name}, ms": milliseconds(name) for name in contenders}
    rows["Statistics ÷ flat read"] = against(measure, read)
    rows["Statistics ÷ read by tensor"] = against(measure, read_each)
    rows |= {f"Update ÷ {baseline}": against(update, baseline) for baseline in baselines}
    rows["torch's five passes ÷ both"] = against(theirs, both)
    print(f"{processor()}, {instruction_set()}, torch {torch.__version__}")
    print_table(results, rows)
    cross_entropy(seconds, device, 512, torch.float32)
    if cpu_adam is None:
        print("DeepSpeed is not installed, so CPUAdam was not measured. `pip install deepspeed` adds it.")


def cross_entropy(seconds, device, height, dtype):
    """The loss and its gradient. Ours reads and writes each logit once, as a copy does."""
    results = {}
    for width in 50_304, 151_936:
        logits = torch.randn(height, width, device=device, dtype=dtype, requires_grad=True)
        targets, weights = torch.randint(width, [height], device=device), torch.ones(height, device=device)
        work = logits.detach().clone()
        contenders = {
            "Copy": partial(work.copy_, logits.detach()),
            "Cross-entropy": partial(ops.softmax_statistics, work, targets, ops.LogitTransform(), weights),
            "torch's cross-entropy": partial(torch_cross_entropy, logits, targets),
        }
        results[f"{height:,} × {width:,} logits"] = race(contenders, seconds / 3)
    copy, ours, theirs = contenders
    rows = {f"{name}, ms": milliseconds(name) for name in contenders}
    print_table(
        results,
        rows | {"Share of copy bandwidth": against(copy, ours), "torch's ÷ ours": against(theirs, ours)},
    )


def torch_cross_entropy(logits, targets):
    torch.autograd.grad(torch.nn.functional.cross_entropy(logits.float(), targets), logits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=15, help="time to spend on each column (default: 15)"
    )
    flags = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        on_host(flags.seconds)
    except Refusal as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    main()
