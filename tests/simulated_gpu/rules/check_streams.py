"""Streams, events, pinned memory and kernel launches each fail without their wait, and work with it."""

import ctypes
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import cupy
import numpy as np
import pytest
import torch

either_way = pytest.mark.parametrize("waits", [True, False])


@pytest.fixture
def side():
    torch.cuda.synchronize()
    yield torch.cuda.Stream()
    torch.cuda.synchronize()


def fails_unless(waits):
    return nullcontext() if waits else pytest.raises(RuntimeError, match="Missing wait")


def raw_value(tensor):
    return ctypes.c_float.from_address(tensor.data_ptr())


@either_way
@pytest.mark.parametrize(("first", "second"), [("neg_", "neg"), ("neg", "neg_"), ("neg_", "neg_")])
def test_a_write_needs_an_order(side, waits, first, second):
    x = torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    getattr(x, first)()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), fails_unless(waits):
        getattr(x[2:], second)()


def test_reads_and_separate_parts_need_none(side):
    x = torch.ones(4, 3, device="cuda")
    torch.cuda.synchronize()
    x[:, 0].add_(x[:, 2])
    with torch.cuda.stream(side):
        x[:, 1].sub_(x[:, 2])
    torch.cuda.synchronize()
    assert x.tolist() == [[2, 0, 1]] * 4


def test_an_event_covers_only_the_work_before_it(side):
    early = torch.ones(4, device="cuda")
    event = torch.cuda.current_stream().record_event()
    late = torch.ones(4, device="cuda")
    event.wait(side)
    with torch.cuda.stream(side):
        assert early.sum().item() == 4
        with fails_unless(False):
            late.sum()


@pytest.mark.parametrize("pinning", ["allocated", "copied", "registered"])
def test_a_download_into_pinned_memory_arrives_when_the_host_waits(side, pinning):
    host = torch.zeros(4, pin_memory=pinning == "allocated")
    host = host.pin_memory() if pinning == "copied" else host
    if pinning == "registered":
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host[1:].is_pinned()
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    event.wait(side)
    assert not event.query() and np.isnan(raw_value(host).value)
    with fails_unless(False):
        host.sum()
    event.synchronize()
    assert event.query() and host.tolist() == [1] * 4
    if pinning == "registered":
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(host.data_ptr()))
        assert not host.is_pinned()


@either_way
def test_the_source_of_an_upload_must_stay_as_it_is(side, waits):
    host = torch.ones(4, pin_memory=True)
    host.to("cuda", non_blocking=True)
    if waits:
        torch.cuda.synchronize()
    raw_value(host).value = 2
    with fails_unless(waits):
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("action", "num_waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: torch.tensor([1.0], device="cuda"), 1),
        (lambda x: torch.empty(4).copy_(x, non_blocking=True), 1),
        (lambda x: torch.empty(8, pin_memory=True)[::2].copy_(x, non_blocking=True), 1),
        (lambda x: torch.ones(2**15).to("cuda", non_blocking=True), 1),
        (lambda x: torch.ones(2**15, pin_memory=True).to("cuda", non_blocking=True), 0),
        (lambda x: x.to("cpu", non_blocking=True), 0),
        (lambda x: x[x.long()] * 2, 0),
    ],
)
def test_the_record_counts_host_waits(side, action, num_waits, tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_RECORD", str(tmp_path))
    action(torch.ones(4, device="cuda"))
    path = tmp_path / f"{os.getpid()}.jsonl"
    events = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    assert sum(event["kind"] == "sync" for event in events) == num_waits


@pytest.mark.parametrize("care", ["record_stream", "wait", None])
def test_memory_that_another_stream_uses_must_not_be_reused(side, care):
    x = torch.ones(4, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if care == "record_stream":
        x.record_stream(side)
    if care == "wait":
        torch.cuda.current_stream().wait_stream(side)
    del x
    with fails_unless(care):
        torch.empty(4, device="cuda")


@either_way
def test_another_thread_follows_the_same_rules(side, waits):
    x = torch.ones(4, device="cuda")
    ready = torch.cuda.current_stream().record_event()

    def download():
        with torch.cuda.stream(side):
            if waits:
                ready.wait()
            return x.cpu()

    with ThreadPoolExecutor(1) as writer, fails_unless(waits):
        assert writer.submit(download).result().tolist() == [1] * 4


REVERSE = """extern "C" __global__ void reverse(const long long* table) {
  __shared__ float values[64];
  float* x = (float*)table[0];
  values[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = values[63 - threadIdx.x];
}"""


def reverse(x):
    table = torch.tensor([x.data_ptr()]).to("cuda", non_blocking=True)
    cupy.RawKernel(REVERSE, "reverse")((1,), (64,), (np.uint64(table.data_ptr()),))


@either_way
def test_a_kernel_runs_on_cupys_stream_and_not_torchs(side, waits):
    with torch.cuda.stream(side):
        x = torch.arange(64.0, device="cuda")
        with cupy.cuda.Stream.from_external(side) if waits else nullcontext(), fails_unless(waits):
            reverse(x)
            assert x.tolist() == [*range(63, -1, -1)]


def test_a_kernel_cannot_reach_the_host(side):
    with pytest.raises(RuntimeError, match="not live memory of cuda:0"):
        reverse(torch.ones(64))
