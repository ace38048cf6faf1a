import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from shardtrain.cli import doctor
from shardtrain.launch import gpus
from shardtrain.ops import cupy_install, selection


@pytest.fixture
def report(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpus, "visible_gpus", list)
    monkeypatch.setattr(doctor, "_NVIDIA_DRIVER", tmp_path / "driver")
    monkeypatch.setattr(selection, "fused_backend", selection.fused_backend.__wrapped__)

    def run():
        status, text = doctor.main([]), capsys.readouterr().out
        assert status == (0 if text.endswith("No faults found.\n") else 1)
        return text

    return run


def test_a_healthy_host(report):
    text = report()
    assert torch.__version__ in text and "native (C++" in text and text.endswith("No faults found.\n")


def test_a_missing_compiler_is_explained_in_plain_text(report, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "\x1b[31mred"))
    text = report()
    assert "no-such-compiler" in text and "apt install g++" in text and "1 fault found" in text
    assert "\x1b" not in text


def test_a_driver_that_torch_cannot_use(report, monkeypatch):
    doctor._NVIDIA_DRIVER.touch()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "Install a CUDA build of torch" in report()


def test_an_old_driver_and_an_old_gpu(report, monkeypatch):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: [gpus.Gpu("Tesla V100", "GPU-1", 70, 12040)])
    monkeypatch.setattr(gpus, "torch_cuda_version", lambda: "13.0")
    assert "Update the driver to 580" in report()
    gpu = SimpleNamespace(name="Tesla V100", major=7, minor=0, total_memory=2**34)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    assert "(sm_70) is too old for this torch" in report()


@pytest.mark.parametrize(
    ("installed", "advice"),
    [
        ({}, "CuPy is not installed. Run: pip install 'cupy-cuda13x>=14'"),
        (
            {"cupy-cuda12x": "14.3.0"},
            "CUDA 13.0. Run: pip uninstall -y cupy-cuda12x && pip install 'cupy-cuda13x",
        ),
        ({"cupy-cuda12x": "14.3.0", "cupy-cuda13x": "14.3.0"}, "installed over each other"),
        ({"cupy-cuda13x": "13.6.0"}, "older than 14"),
        ({"cupy-cuda13x": "14.3.0"}, "CuPy does not load"),
    ],
)
def test_a_missing_or_mismatched_cupy(report, monkeypatch, installed, advice):
    gpu = SimpleNamespace(name="Some GPU", major=9, minor=0, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cupy_install, "installed_cupys", lambda: installed)
    monkeypatch.setitem(sys.modules, "cupy", None)
    text = report()
    assert "Some GPU, sm_90, 80.0 GiB" in text and advice in text


def test_help_does_not_import_torch():
    script = (
        "import sys; sys.modules['torch'] = None; from shardtrain.cli.doctor import main; main(['--help'])"
    )
    assert "kernels" in subprocess.check_output([sys.executable, "-c", script], text=True)
