"""Evidence for the CUDA kernels that needs no GPU. test_passes.py runs their cases on the host."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ops.harness import nvrtc, sanitized
from ops.harness.cases import ADAM
from ops.harness.shim import HOST, cuda_on_host
from shardtrain import ops
from shardtrain.ops import cuda, selection, table
from shardtrain.ops.selfcheck import failed_pass

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC and GCC's sanitizers need Linux")
SUMS_ROWS = "rms_norm", "rms_norm_backward"
OLDEST, *NEWER = nvrtc.ARCHITECTURES
wide = pytest.mark.simulated_gpu


@pytest.fixture(scope="module")
def launched_types():
    with cuda_on_host() as cupy:
        assert failed_pass(selection.backend_for(HOST), HOST) is None
    return {launch.name: launch.types for launch in cupy.launches}


@pytest.mark.parametrize("architecture", [OLDEST, *(pytest.param(each, marks=wide) for each in NEWER)])
@pytest.mark.parametrize("file", cuda.KERNELS)
def test_nvrtc_compiles_what_is_launched(file, architecture, launched_types):
    ptx, log = nvrtc.compile_for(file, architecture)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert len(frames) >= len(cuda.KERNELS[file]) and set(frames) == {("0", "0", "0")}, log
    assert not re.search(r"warning(?!: Architectures prior)", log), log

    entries = dict(re.findall(r"(?s)\.entry (\w+)(\(.*?\n\}\n(?=\s*(?://|\.|$)))", ptx))
    assert sorted(entries) == sorted(cuda.KERNELS[file])
    for name, code in entries.items():
        parameters = re.findall(r"\.param \.([uf])(\d+)", code[: code.index(")")])
        in_ptx = "".join(f"{kind}{int(bits) // 8}" for kind, bits in parameters)
        assert launched_types[name].replace("i", "u") == in_ptx
        assert not re.search(r"\b(atom|red)\.", code)
        assert name.startswith(("join", "dequantize")) or "ld.global.v4.u32" in code
        assert ("shfl.sync.down" in code) == (file in ("measure.cu", "cross_entropy.cu") or name in SUMS_ROWS)
    assert file == "measure.cu" or "st.global.v4" in ptx
    assert file not in ("scale.cu", "adamw.cu") or "fma." not in ptx


def test_a_long_list_takes_as_many_launches_as_a_short_one():
    tensors = list(torch.ones(3000, 5))
    with cuda_on_host() as cupy:
        cupy.first_block = 2999
        ops.scale_(tensors, ops.GradScaling(clip=0.5))
        ops.adamw_(*(list(column) for column in torch.ones(4, 3000, 5)), step=1, **ADAM)
        ops.measure(tensors)
    launches = [(launch.name, launch.blocks) for launch in cupy.launches]
    assert launches == [("scale", 3000), ("adamw", 3000), ("measure_two", 3000), ("join_two", 1)]
    assert tensors[-1].tolist() == [0.5] * 5


def test_a_step_runs_on_torchs_stream_and_the_host_reads_nothing(monkeypatch):
    master, grad, exp_avg, exp_avg_sq = torch.tensor([[1.0, 1], [3, 4], [0, 0], [0, 0]])
    with cuda_on_host() as cupy, monkeypatch.context() as patch:
        for reader in ("item", "tolist", "numpy", "__float__", "__int__", "__bool__"):
            patch.setattr(torch.Tensor, reader, lambda self: pytest.fail("the host read a tensor"))
        records = torch.stack([ops.measure([grad[:1]]), ops.measure([grad[1:]])])
        scaling = ops.GradScaling(clip=ops.clip_factor(ops.combine(records, 2)[0], 1.0))
        ops.adamw_([master], [grad], [exp_avg], [exp_avg_sq], step=1, scaling=scaling, **ADAM)
        stream = torch.cuda.current_stream(HOST)
    assert all(launch.stream is stream and launch.device == HOST.index for launch in cupy.launches)
    assert exp_avg.tolist() == pytest.approx([0.06, 0.08])


def test_a_table_is_uploaded_once_for_each_stream():
    grad = torch.ones(3)
    with cuda_on_host() as cupy:
        for handle in (1, 1, 2):
            torch.cuda.current_stream(HOST).cuda_stream = handle
            ops.scale_([grad], ops.GradScaling(clip=0.5))
    first, again, elsewhere = (launch.arguments[0] for launch in cupy.launches)
    assert first == again != elsewhere


def test_a_table_is_built_again_only_if_its_tensors_have_changed(monkeypatch):
    built, build = [], table.build_table
    monkeypatch.setattr(table, "build_table", lambda *args: built.append(1) or build(*args))
    memory = torch.ones(9)
    grads = [memory[:4], memory[4:]]
    with cuda_on_host():
        norms = [ops.measure(grads, 1)[0] for _ in range(3)]
        assert len(built) == 1
        grads[0].data = torch.full([4], 2.0)
        norms.append(ops.measure(grads, 1)[0])
        grads[1].data = memory[4:6]
        norms.append(ops.measure(grads, 1)[0])
        assert norms == [9, 9, 9, 13, 10]
        grads.pop()
        assert not selection.backend_for(HOST)._tables._known


@pytest.mark.parametrize(
    ("sanitizer", "runtime", "finding"),
    [("thread", "libtsan.so", "data race"), ("address", "libasan.so", "heap-buffer-overflow")],
)
def test_sanitizers_find_nothing_until_a_kernel_is_broken(sanitizer, runtime, finding):
    preload = subprocess.check_output(["g++", f"-print-file-name={runtime}"], text=True).strip()
    settings = [f"LD_PRELOAD={preload}", "TSAN_OPTIONS=halt_on_error=1", "ASAN_OPTIONS=detect_leaks=0"]
    # Older sanitizers cannot start under the wider address randomisation of newer kernels.
    fixed_layout = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_layout, "true"], capture_output=True).returncode:
        fixed_layout = []
    result = subprocess.run(
        [*fixed_layout, "env", *settings, sys.executable, "-m", sanitized.__name__, sanitizer],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    before, clean, after = result.stderr.partition(sanitized.CLEAN)
    assert clean and "Sanitizer" not in before, result.stderr
    assert finding in after and "measure_two" in after, result.stderr
