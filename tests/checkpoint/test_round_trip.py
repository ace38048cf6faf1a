"""What one layout saves, any other loads."""

import math
import random
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shardtrain.checkpoint import snapshot
from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.manifest import ITEM_BYTES
from shardtrain.checkpoint.saver import Saver
from shardtrain.checkpoint.stored import Checkpoint, newest_sound
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from support.ranks import on_ranks

FIXTURE = Path(__file__).parent / "format_1"
SHAPES = [(), (1,), (13,), (12, 6), (1, 40), (3, 4, 5), (0, 3)]


def saved(folder, tensors, values=None):
    saver = Saver(folder, Axis(), None)
    saver.save(1, tensors, values or {})
    saver.close()
    return newest_sound(folder)


def counting(shape):
    return torch.arange(1.0, math.prod(shape) + 1).view(shape)


def random_layouts(shape, num_ranks, seed):
    """Deals out strips of one dim to ranks, as fused QKV does. Some ranks get nothing."""
    chance = random.Random(seed)
    dim = chance.randrange(len(shape) or 1)
    size = (shape or (1,))[dim]
    cuts = [0, *sorted(chance.randint(0, size) for _ in range(5)), size]
    owners = [chance.randrange(num_ranks) for _ in range(6)]
    strips = [[range(cuts[i], cuts[i + 1]) for i in range(6) if owners[i] == r] for r in range(num_ranks)]
    return [Layout.whole("x", shape).select(dim, spans) for spans in strips]


def test_ranks_save_and_other_layouts_load(tmp_path):
    cases = {f"{shape}/{seed}": (shape, seed) for shape in SHAPES for seed in range(8)}

    def save_on_ranks():
        snapshot.CHUNK_BYTES = 64
        rank, tensors = dist.get_rank(), {}
        for key, (shape, seed) in cases.items():
            layout = random_layouts(shape, 3, seed)[rank]
            tensors[key] = layout.attach(layout.take(counting(shape)))
        replica = replace(Layout.whole("replica", (2,)), counts=rank == 2)
        tensors["replica"] = replica.attach(torch.full((2,), rank))
        tensors[f"stage{rank}"] = torch.tensor(rank)
        if rank:
            tensors["buffer"] = torch.full((50,), rank)
        saver = Saver(tmp_path, Axis.of(dist.group.WORLD), None)
        saver.save(100, tensors, {"rank": rank})
        saver.close()
        return Checkpoint.open(tmp_path / "step_00000100").values

    assert on_ranks(3, save_on_ranks) == [{"rank": 0}] * 3
    checkpoint = newest_sound(tmp_path)
    for key, (shape, seed) in cases.items():
        assert checkpoint.entries[key] == (shape, "float32")
        for layout in [Layout.whole("x", shape), *random_layouts(shape, 2, seed + 100)]:
            local = layout.attach(torch.zeros(layout.local_shape))
            load(checkpoint, {key: local})
            assert torch.equal(local, layout.take(counting(shape))), key
    rest = {"replica": torch.zeros(2), "buffer": torch.zeros(50), "stage2": torch.zeros(())}
    load(checkpoint, rest)
    assert [tensor.unique().item() for tensor in rest.values()] == [2, 1, 2]
    once = sum(4 * math.prod(shape) for shape, _ in cases.values()) + 8 * (2 + 3 + 50)
    assert sum(file.stat().st_size for file in checkpoint.path.glob("*.bin")) == once


def test_every_dtype_keeps_its_bits(tmp_path):
    noise = torch.randint(256, (3, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {
        name: (noise % 2 if name == "bool" else noise).view(getattr(torch, name)) for name in ITEM_BYTES
    }
    targets = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    load(saved(tmp_path, tensors), targets)
    for name, target in targets.items():
        assert torch.equal(target.view(torch.uint8), tensors[name].view(torch.uint8)), name


def test_strides_parameters_and_casts(tmp_path):
    whole = counting((4, 6))
    tensors = {"t": torch.nn.Parameter(whole.T), "one": whole[1:2, 2], "wide": whole[0].expand(2, 6)}
    targets = {key: torch.nn.Parameter(torch.zeros_like(t, dtype=torch.half)) for key, t in tensors.items()}
    load(saved(tmp_path, tensors), targets)
    torch.testing.assert_close(targets, tensors, rtol=0, atol=0, check_dtype=False)


def test_reads_only_the_chunks_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "CHUNK_BYTES", 80)
    checkpoint = saved(tmp_path, {"x": counting((100, 10)), "y": counting((50,))})
    starts, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *args: starts.append(args[2].start) or read(*args))
    load(checkpoint, {"x": Layout.whole("x", (100, 10)).rows(41, 45).attach(torch.zeros(4, 10))})
    assert starts == [(40, 0), (42, 0), (44, 0)]


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("wieght", (2, 3), "holds no wieght .*nearest is 'weight'"),
        ("weight", (3, 2), r"weight .*\[2, 3\].*\[3, 2\]"),
    ],
)
def test_a_misfit_is_refused_before_anything_changes(tmp_path, key, shape, message):
    checkpoint = saved(tmp_path, {"bias": torch.ones(2), "weight": torch.ones(2, 3)})
    bias = torch.zeros(2)
    with pytest.raises(Refusal, match=message):
        load(checkpoint, {"bias": bias, key: torch.zeros(shape)})
    assert not bias.any()


def test_values_survive_and_nothing_warns(tmp_path, capfd):
    values = {
        "text": "é\n\ud800",
        "big": 2**80,
        "float": 0.1 + 0.2,
        "nested": {"z": [None, True], "a": 1e300},
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert saved(tmp_path, {}, values).values == values
    assert not caught and capfd.readouterr() == ("", "")


def test_format_1_still_opens():
    checkpoint = newest_sound(FIXTURE)
    tensors = {"matrix": torch.zeros(4, 3), "half": torch.zeros(2), "count": torch.zeros(())}
    load(checkpoint, tensors)
    assert (checkpoint.step, checkpoint.values) == (7, {"scale": 65536.0, "note": "é"})
    expected = {"matrix": counting((4, 3)), "half": torch.tensor([1.5, -2.0]), "count": torch.tensor(7.0)}
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def test_the_documented_reader_needs_only_numpy():
    page, names = (Path(__file__).parents[2] / "docs/reference/checkpoint-format.md").read_text(), {}
    exec(page.split("```python")[1].split("```")[0], names)
    read = [names["read"](FIXTURE / "step_00000007", key).tolist() for key in ("matrix", "count")]
    assert read == [counting((4, 3)).tolist(), 7]


def test_metadata_is_read_without_torch():
    program = (
        "import sys; from shardtrain.checkpoint.stored import newest_sound;"
        "print(newest_sound(sys.argv[1]).step, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, FIXTURE], text=True) == "7 False\n"
