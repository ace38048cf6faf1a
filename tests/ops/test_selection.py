import ctypes.util
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch

from shardtrain import ops
from shardtrain.core.errors import Refusal
from shardtrain.ops import compiler, selection
from shardtrain.ops.backend import Unavailable
from shardtrain.ops.native import NativeKernels
from shardtrain.ops.selfcheck import failed_pass
from support.ranks import on_ranks

HOST = torch.device("cpu")


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """An empty cache, and a stand-in compiler that notes each call and hands over the real library."""
    library = compiler.load_library()._name
    script = tmp_path / "my compiler"
    script.write_text(
        f'#!/bin/sh\necho >> "$0.calls"\nsleep 0.3\nfor last; do :; done\ncp "{library}" "$last"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "fused_backend", selection.fused_backend.__wrapped__)
    return SimpleNamespace(
        script=script, calls=lambda: (tmp_path / "my compiler.calls").read_text().count("\n")
    )


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_modes(caplog):
    before = torch.get_rng_state()
    selection.fused_backend.cache_clear()
    assert ops.select("auto", [HOST, torch.device("cpu:0")]) == ops.select("fused", [HOST]) == ["native"]
    assert ops.select("torch", [HOST]) == ["torch"]
    assert warnings_in(caplog) == [] and torch.equal(torch.get_rng_state(), before)
    with pytest.raises(Refusal, match="Did you mean fused"):
        ops.select("fuse", [HOST])


def test_without_a_compiler_auto_says_so_once_and_fused_refuses(fresh, monkeypatch, caplog):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    assert ops.select("auto", [HOST]) == ["torch"]
    assert ops.grad_stats(torch.tensor([3.0, 4])).norm == 5
    (warning,) = warnings_in(caplog)
    assert "plain torch" in warning and "no C++ compiler" in warning and "\n" not in warning
    with pytest.raises(Refusal, match=r"trainer.kernels=fused.*apt install g\+\+"):
        ops.select("fused", [HOST])


def test_a_failing_compiler_is_quoted(fresh):
    fresh.script.write_text("#!/bin/sh\necho 'In file x:' >&2\necho 'error: too old' >&2\nexit 1\n")
    with pytest.raises(Refusal, match="error: too old"):
        ops.select("fused", [HOST])


def test_a_torch_that_hides_its_threads_is_named(monkeypatch):
    library = compiler.load_library()
    monkeypatch.setattr(torch._C, "__file__", ctypes.util.find_library("m"))
    with pytest.raises(Unavailable, match="does not share its threads"):
        NativeKernels(library)


def test_racing_ranks_compile_once(fresh):
    def measure_on_two_threads():
        from shardtrain.ops import grad_stats, select

        torch.set_num_threads(2)
        torch.distributed.barrier()
        return select("fused", [HOST]), grad_stats(torch.ones(1000, 1000)).norm

    assert on_ranks(3, measure_on_two_threads) == [(["native"], 1000)] * 3
    assert fresh.calls() == 1


def test_a_damaged_library_is_built_again(fresh, tmp_path):
    folder = (library := tmp_path / compiler.load_library()._name).parent
    start = library.read_bytes()[:5000]
    shutil.rmtree(folder)  # the loaded file must not shrink under this process
    folder.mkdir()
    library.write_bytes(start)
    assert ops.select("fused", [HOST]) == ["native"]
    assert fresh.calls() == 2


def test_an_unusable_cache_costs_only_time(fresh, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert ops.select("fused", [HOST]) == ["native"]
    (warning,) = warnings_in(caplog)
    assert "SHARDTRAIN_CACHE" in warning


@pytest.mark.parametrize(
    ("method", "name"), [("measure", "statistics"), ("scale_", "scaling"), ("adamw_", "AdamW")]
)
def test_the_self_check_catches_a_wrong_kernel(fresh, monkeypatch, method, name):
    right = getattr(NativeKernels, method)

    def unclamped(self, *arguments):
        *rest, scaling = arguments
        return right(self, *rest, ops.GradScaling(scaling.unscale, None, scaling.clip))

    monkeypatch.setattr(NativeKernels, method, unclamped)
    with pytest.raises(Refusal, match=f"the {name} kernel disagreed"):
        ops.select("fused", [HOST])


def test_the_self_check_ignores_torchs_defaults():
    backend = selection.fused_backend(HOST)
    with torch.device("meta"), torch.inference_mode():
        assert failed_pass(backend, HOST) is None


def test_an_error_inside_cupy_becomes_one_line(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("libnvrtc.so.13:\ncannot open")

    monkeypatch.setattr(selection, "import_cupy", lambda: SimpleNamespace(RawKernel=broken))
    with pytest.raises(Unavailable, match=r"libnvrtc.so.13: cannot open.*Update CuPy"):
        selection.fused_backend.__wrapped__(torch.device("cuda", 0))
