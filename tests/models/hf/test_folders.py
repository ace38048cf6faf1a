"""A model's folder may be a stranger's, and may hold things that are private."""

import os
import shutil

import pytest

from models.hf.tiny import save_tiny
from shardtrain.core.errors import Refusal
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.models.hf.files import hub, peft_format
from shardtrain.models.hf.files.original import Original, companion_files

JSON_FILES = "config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", hub.INDEX


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("sound"), "llama", shard_size="30KB")
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "model")


def read_all(folder):
    return hub.read_config(str(folder)), Original.of_pretrained(str(folder)), load_tokenizer(folder)


def test_only_a_models_own_files_are_taken_and_the_rest_are_named(folder, caplog):
    caplog.set_level("INFO")
    theirs = {file.name for file in companion_files(str(folder))}
    more = {"LICENSE.txt", "preprocessor_config.json", "modeling_tiny.py"}
    private = ["hf_token.txt", "notes.md", "train.json", "train.py", ".env"]
    for name in *more, *private, "../secret":
        (folder / name).write_text("{}")
    (folder / "README.md").symlink_to("../secret")
    (folder / "NOTICE").symlink_to("LICENSE.txt")
    assert {file.name for file in companion_files(str(folder))} == theirs | more | {"NOTICE"}
    assert all(name in caplog.text for name in [*private, "README.md (a link)"])


@pytest.mark.parametrize("pattern", [*JSON_FILES, "model-00001*"])
def test_a_link_out_of_the_folder_is_refused(folder, pattern):
    file = next(folder.glob(pattern))
    file.symlink_to(file.rename(folder.parent / file.name))
    with pytest.raises(Refusal, match=f"{file.name} is a link to"):
        read_all(folder)


@pytest.mark.parametrize("name", JSON_FILES)
def test_deep_or_huge_json_is_refused(folder, name):
    (folder / name).write_text('{"a":' * 100_000 + "1" + "}" * 100_000)
    with pytest.raises(Refusal, match=r"nested more than 64 deep|recursion"):
        read_all(folder)
    os.truncate(folder / name, 10**10)
    with pytest.raises(Refusal, match=f"{name} has 10,000,000,000 bytes, and the limit is"):
        read_all(folder)


def test_an_adapters_folder_is_read_by_the_same_rules(tmp_path):
    (tmp_path / peft_format.CONFIG).write_text("[" * 100_000)
    with pytest.raises(Refusal, match="nested more than 64 deep"):
        peft_format.read_config(str(tmp_path))
    (tmp_path / peft_format.WEIGHTS).symlink_to("../private.safetensors")
    with pytest.raises(Refusal, match="is a link to"):
        peft_format.read_config(str(tmp_path))


@pytest.mark.parametrize("name", ["shardtrain.json", "original/tokenizer_config.json"])
def test_a_saved_tokenizer_is_read_by_the_same_rules(folder, tmp_path, name):
    load_tokenizer(folder).save(saved := tmp_path / "tokenizer")
    (saved / name).write_text("[" * 100_000)
    with pytest.raises(Refusal, match="nested more than 64 deep"):
        load_tokenizer(saved)
    (saved / name).symlink_to((saved / name).rename(tmp_path / "private.json"))
    with pytest.raises(Refusal, match="is a link to"):
        load_tokenizer(saved)
