"""An export is the model that was trained, wherever its files went since, and holds nothing private."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import transformers

from data.chats import PLAIN, chat, write_lines, write_tokenizer
from models.hf.tiny import edit_config, run_in, save_tiny
from shardtrain.cli import export, resume, sample
from shardtrain.core.errors import Refusal

CHAT = [
    *(
        "+recipe=chat",
        "data.path=chats.jsonl",
        "data.val_path=held_out.jsonl",
        "data.chat_template=chat.jinja",
    ),
    *("trainer.steps=1", "trainer.batch_size=2", "trainer.device=cpu", "parallel.dp=1"),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with a base model, and two runs from it. The user typed no absolute path."""
    with chdir(home := tmp_path_factory.mktemp("project")):
        (base := home / "models/base").mkdir(parents=True)
        size = write_tokenizer(base, None)
        save_tiny(base, "llama", vocab_size=size, bos_token_id=0, eos_token_id=1)
        write_tokenizer(base, None)
        edit_config(base, _name_or_path=str(base))
        for name in "hf_token.txt", "train.json", "notes.md", "train.py":
            (base / name).write_text('["PRIVATE"]')
        write_lines(home / "chats.jsonl", [{"messages": chat(word, "yes")} for word in ("one", "two")])
        write_lines(home / "held_out.jsonl", [{"messages": chat("three", "no")}])
        Path("chat.jinja").write_text(PLAIN)
        run_in("runs/full", *CHAT, "model.pretrained=models/base")
        run_in("runs/lora", *CHAT, "model.pretrained=models/base", "lora.rank=2")
    return home


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """The project, moved as a whole."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "moved"))
    away = trained.rename(tmp_path / "away")
    yield Path.cwd()
    away.rename(trained)


def exported(run, *arguments):
    out = Path(f"out{len(list(Path().glob('out*')))}")
    assert export.main([str(run), str(out), *arguments]) == 0
    return {str(file.relative_to(out)): file.read_bytes() for file in out.rglob("*") if file.is_file()}


def test_nothing_private_leaves(trained, project):
    adapter = exported("runs/lora", "--adapter")
    assert json.loads(adapter["adapter_config.json"])["base_model_name_or_path"] == "models/base"
    exports = exported("runs/full"), exported("runs/lora"), adapter
    for name, content in (item for files in exports for item in files.items()):
        assert b"PRIVATE" not in content and bytes(trained.parent) not in content, name
    assert not any(b"PRIVATE" in file.read_bytes() for file in Path("runs").rglob("*") if file.is_file())
    assert "hf_token.txt, notes.md, train.json, train.py" in Path("runs/full/shardtrain.log").read_text()


def test_a_best_that_was_copied_by_itself_lacks_nothing(project):
    whole = exported("runs/full")
    shutil.copytree("runs/full/checkpoints/best", "best")
    for folder in "runs", "models":
        shutil.rmtree(folder)
    Path("chat.jinja").unlink()
    assert exported("best") == whole
    assert transformers.AutoTokenizer.from_pretrained("out1").chat_template == PLAIN
    assert json.loads(whole["generation_config.json"])["eos_token_id"] == [1, 3]
    Path("best/tokenizer").rename("kept")
    with pytest.raises(Refusal, match="best lacks its tokenizer/"):
        exported("best")
    assert exported("best", "data.tokenizer=kept") == whole


def test_a_second_stage_exports_the_first_ones_config(trained, project):
    shutil.copytree("runs/full/checkpoints/best", "best")
    edit_config(shutil.copytree("models/base", trained / "models/base"), rms_norm_eps=0.5)
    try:
        first = exported("runs/full")
        second = exported(run_in("second", *CHAT, "checkpoint.init_from=best", "data.seq_len=48"))
        shutil.rmtree("second/original")
        rebuilt = exported("second")
    finally:
        shutil.rmtree(trained)
    assert second.pop("model.safetensors") != first.pop("model.safetensors")
    assert second == first
    assert json.loads(rebuilt["config.json"])["rms_norm_eps"] == 1e-3


def test_sample_uses_the_template_that_was_trained(trained, capsys):
    (template := trained / "chat.jinja").write_text(PLAIN.replace("<|", "edited <|"))
    arguments = [f"{trained}/runs/full", "--prompt=two", "--max-tokens=1"]
    try:
        sample.main(arguments)
        assert capsys.readouterr().out.startswith("<s><|user\ntwo|>\n<|assistant\n")
        sample.main([*arguments, f"data.chat_template={template}"])
        assert capsys.readouterr().out.startswith("<s>edited <|user")
    finally:
        template.write_text(PLAIN)


def test_a_base_is_found_beside_its_run_or_by_a_relative_path(project):
    merged = exported("runs/lora")
    data = "data.path=chats.jsonl", "data.val_path=held_out.jsonl"
    Path("models/base").rename("elsewhere")
    with pytest.raises(Refusal, match="models/base is not a folder"):
        exported("runs/lora")
    assert exported("runs/lora", "model.pretrained=elsewhere") == merged
    assert resume.main(["runs/lora", "model.pretrained=./elsewhere", "trainer.steps=2", *data]) == 0
    assert exported("runs/lora") != merged
