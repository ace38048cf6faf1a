"""The checks of the driver and the GPUs, against a small library that answers as libcuda does."""

import subprocess

import pytest
import torch

import shardtrain
from shardtrain.core.errors import Refusal
from shardtrain.launch import gpus
from shardtrain.launch.job import Job, run
from shardtrain.launch.local import client

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]
DRIVER = r"""
#include <cstdio>
#include <cstdlib>
#include <cstring>
extern "C" {
int cuInit(unsigned) { return getenv("NO_DEVICE") ? 100 : 0; }
int cuDriverGetVersion(int* version) { *version = atoi(getenv("DRIVER_CUDA")); return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index + 1; return 0; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "Card %d", device); return 0; }
int cuDeviceGetUuid(char* uuid, int device) { memset(uuid, device, 16); uuid[0] = 0; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? (device == 1 ? 8 : 7) : attribute == 76 ? (device == 1 ? 6 : 0) : -1;
  return 0;
}
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


@pytest.fixture
def driver(library, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library))
    monkeypatch.setenv("DRIVER_CUDA", "13000")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "torch_cuda_version", lambda: "13.0")
    monkeypatch.setattr(gpus, "_ask_driver", gpus._ask_driver.__wrapped__)


def test_the_answers_are_those_of_torch():
    assert gpus.torch_cuda_version() == torch.version.cuda
    assert gpus.torch_architectures() == torch.cuda.get_arch_list()
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    assert [(gpu.name, gpu.uuid, gpu.capability) for gpu in gpus.visible_gpus()] == [
        (card.name, f"GPU-{card.uuid}", 10 * card.major + card.minor) for card in cards
    ]


def test_the_driver_is_asked(driver, monkeypatch):
    assert gpus.visible_gpus() == [
        gpus.Gpu("Card 1", "GPU-00010101-0101-0101-0101-010101010101", 86, 13000),
        gpus.Gpu("Card 2", "GPU-00020202-0202-0202-0202-020202020202", 70, 13000),
    ]
    monkeypatch.setenv("NO_DEVICE", "1")
    assert gpus.visible_gpus() == []


def test_an_old_driver_is_refused_before_the_run_has_a_folder(driver, monkeypatch, tmp_path):
    monkeypatch.setenv("DRIVER_CUDA", "12040")
    with pytest.raises(Refusal, match=r"up to 12\.4.*CUDA 13\.0.*580 or newer.*torch built for CUDA 12"):
        shardtrain.train(["+recipe=tiny", f"hydra.run.dir={tmp_path / 'run'}"])
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(gpus, "torch_cuda_version", lambda: "12.9")
    gpus.check_driver(gpus.visible_gpus())


def test_an_old_gpu_is_refused_before_any_rank_starts(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "torch_architectures", lambda: CUDA_13)
    monkeypatch.setattr(client, "warm_up", lambda: None)
    with pytest.raises(Refusal, match=r"Card 2 \(sm_70\) is too old.*older CUDA"):
        run(Job("launch.targets:describe", None, 2, "cuda", tmp_path / "log"))
    assert not (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("capability", "built", "fault"),
    [
        (61, CUDA_13, "too old"),
        (75, CUDA_13, None),
        (89, CUDA_13, None),
        (130, CUDA_13, None),
        (70, CUDA_12_6, None),
        (90, CUDA_12_6, None),
        (120, CUDA_12_6, "too new"),
        (80, ["sm_86"], "too old"),
    ],
)
def test_which_code_runs_on_which_gpu(capability, built, fault):
    gpu = gpus.Gpu("Card", "GPU-1", capability, 13000)
    if fault is None:
        gpus.check_architecture(gpu, built)
    else:
        with pytest.raises(Refusal, match=fault):
            gpus.check_architecture(gpu, built)
