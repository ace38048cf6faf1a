"""Damaged and crafted checkpoints are named and passed over, never loaded."""

import hashlib
import json
import os
import pickle
import random
import shutil

import numpy as np
import pytest
import torch

from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.manifest import Chunk, Damaged, Entry, Manifest
from shardtrain.checkpoint.saver import Saver
from shardtrain.checkpoint.stored import Checkpoint, newest_sound
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal

FILES = ["manifest.json", "rank_00000.bin"]


@pytest.fixture
def newest(tmp_path):
    saver = Saver(tmp_path, Axis(), None)
    for step in (1, 2):
        saver.save(step, {"x": torch.full((2, 3), float(step))}, {"step": step})
    saver.close()
    return tmp_path / "step_00000002"


def rewrite(folder, edit):
    """Edits the manifest and signs it again, as docs/reference/checkpoint-format.md says."""
    document = json.loads((folder / "manifest.json").read_text())
    del document["sha256"]
    edit(document)
    document["sha256"] = hashlib.sha256(json.dumps(document, separators=(",", ":")).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(document, indent=1))


@pytest.mark.parametrize("name", FILES)
def test_every_flipped_bit_is_noticed(newest, name):
    sound = (newest / name).read_bytes()
    for bit in range(8 * len(sound.removesuffix(b"}\n"))):
        flipped = bytearray(sound)
        flipped[bit // 8] ^= 1 << bit % 8
        (newest / name).write_bytes(flipped)
        with pytest.raises(Refusal, match=name):
            Checkpoint.open(newest).verify()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda path: os.truncate(path, 0), "is truncated"),
        (lambda path: os.truncate(path, 20), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "corrupt"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.unlink() or os.mkfifo(path), "only plain files"),
        (lambda path: path.symlink_to(path.rename(path.parent.parent / "outside")), "only plain files"),
    ],
)
def test_falls_back_with_a_warning_and_load_refuses(newest, name, harm, fault, caplog):
    harm(newest / name)
    assert newest_sound(newest.parent).step == 1
    (warning,) = caplog.messages
    assert str(newest / name) in warning and fault in warning and "step_00000001" in warning
    with pytest.raises(Damaged, match=f"{name} .*{fault}") as caught:
        load(Checkpoint.open(newest), {"x": torch.zeros(2, 3)})
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_file_from_another_step_is_noticed(newest):
    shutil.copy(newest.with_name("step_00000001") / "rank_00000.bin", newest)
    assert newest_sound(newest.parent).step == 1


def test_none_only_if_no_save_was_completed(newest):
    folder = newest.parent
    assert newest_sound(folder / "absent") is None
    newest.rename(newest.with_suffix(".partial"))
    (folder / "step_00000001" / "manifest.json").unlink()
    with pytest.raises(Refusal, match=r"Every checkpoint .* is damaged.*manifest.json is missing"):
        newest_sound(folder)
    shutil.rmtree(folder / "step_00000001")
    assert newest_sound(folder) is None
    with pytest.raises(Refusal, match="no checkpoint at"):
        Checkpoint.open(newest)


def test_a_newer_format_is_refused_and_not_passed_over(newest):
    (newest / "manifest.json").write_text('{"format_version": 3}')
    with pytest.raises(Refusal, match=r"format 3.*Upgrade"):
        newest_sound(newest.parent)


def test_a_manifest_signed_as_documented_opens(newest):
    rewrite(newest, lambda document: document["values"].update(step=9))
    assert newest_sound(newest.parent).values == {"step": 9}


@pytest.mark.parametrize(
    ("level", "change"),
    [
        ("chunk", {"file": "../step_00000001/rank_00000.bin"}),
        ("chunk", {"file": "rank_00000.bin/../../step_00000001/rank_00000.bin"}),
        ("chunk", {"file": 0}),
        ("chunk", {"offset": -4}),
        ("chunk", {"start": [1, 0]}),
        ("chunk", {"start": [0]}),
        ("chunk", {"shape": [1, 3]}),
        ("tensor", {"chunks": []}),
        ("tensor", {"chunks": [[]]}),
        ("tensor", {"dtype": "load"}),
        ("tensor", {"dtype": []}),
        ("tensor", {"shape": [2.0, 3]}),
        ("document", {"tensors": []}),
        ("document", {"values": []}),
        ("document", {"values": {"loss": float("nan")}}),
        ("document", {"step": "2"}),
        ("document", {"format_version": 0}),
    ],
)
def test_a_crafted_manifest_is_refused_on_opening(newest, level, change):
    def edit(document):
        tensor = document["tensors"]["x"]
        {"document": document, "tensor": tensor, "chunk": tensor["chunks"][0]}[level].update(change)

    rewrite(newest, edit)
    with pytest.raises(Damaged, match=r"manifest\.json is corrupt"):
        Checkpoint.open(newest)


@pytest.mark.parametrize("text", [b"[" * 100_000, b"[]", b"null", b"\xff\xfe\xfd", pickle.dumps({})], ids=len)
def test_other_content_is_damage(newest, text):
    (newest / "manifest.json").write_bytes(text)
    assert newest_sound(newest.parent).step == 1


def test_a_huge_claimed_size_allocates_nothing(newest):
    def edit(document):
        tensor = document["tensors"]["x"]
        tensor["shape"] = tensor["chunks"][0]["shape"] = [2**40, 2**20]

    rewrite(newest, edit)
    checkpoint = Checkpoint.open(newest)
    with pytest.raises(Damaged, match="truncated"):
        checkpoint.read("x", checkpoint.manifest.chunks["x"][0])


def test_the_check_of_coverage_agrees_with_painting():
    chance, num_exact = random.Random(0), 0
    for _ in range(3000):
        painted, chunks = np.zeros((3, 3), int), []
        for _ in range(chance.randint(1, 3)):
            (row, height), (column, width) = (chance.choice([(0, 1), (1, 1), (0, 2), (1, 2)]) for _ in "rc")
            chunks.append(Chunk((row, column), (height, width), "rank_00000.bin", int(painted.sum()), 0))
            painted[row : row + height, column : column + width] += 1
        manifest = Manifest(0, {}, {"x": Entry((2, 2), "uint8")}, {"x": chunks})
        if painted.tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 0]]:
            manifest.check()
            num_exact += 1
        else:
            with pytest.raises(ValueError, match="each of its elements once"):
                manifest.check()
    assert num_exact > 50
