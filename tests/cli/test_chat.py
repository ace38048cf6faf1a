"""A base model learns a few conversations by heart, and then chats: here, and in transformers."""

import io
import json

import pytest
import transformers

from data.chats import PLAIN, chat, write_lines, write_tokenizer
from models.hf.tiny import save_tiny
from shardtrain import train
from shardtrain.cli import eval, export, prepare, resume, sample

CHATS = [chat("one", "yes"), chat("two", "no", "three", "\x1b[2J")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("chat")
    size = write_tokenizer(home / "base", None)
    save_tiny(home / "base", "llama", vocab_size=size, bos_token_id=0, eos_token_id=1)
    write_tokenizer(home / "base", None)
    write_lines(home / "chats.jsonl", [{"messages": messages} for messages in CHATS])
    (home / "chat.jinja").write_text(PLAIN)
    return home


def settings(home):
    return [
        *("+recipe=chat", f"model.pretrained={home}/base", f"data.path={home}/chats.jsonl"),
        *(f"data.chat_template={home}/chat.jinja", "data.val_fraction=0"),
    ]


def test_prepare_shows_what_is_learnt(home, capsys):
    assert prepare.main([*settings(home), "--show", "5"]) == 0
    _, first, second = capsys.readouterr().out.split("\nSample ")
    assert first.startswith("1 of 2: 13 tokens, 2 counted\n<s><|user\none|>\n<|assistant\n[[yes|>]]\n")
    assert "[[no|>]]\n<|user\nthree|>\n<|assistant\n[[\\x1b[2J|>]]\n" in second


def test_the_run_and_its_export_stop_at_the_end_of_the_turn(home, capsys, monkeypatch, caplog):
    caplog.set_level("INFO", "shardtrain")
    run, out = home / "run", home / "out"
    length = ["trainer.steps=60", "trainer.batch_size=2", "optimizer.lr=0.02", "trainer.device=cpu"]
    train([*settings(home), *length, "parallel.dp=1", f"hydra.run.dir={run}"])
    # The run has its own copy of the template.
    template = (home / "chat.jinja").rename(home / "moved.jinja")
    assert resume.main([str(run), "trainer.steps=61"]) == 0
    capsys.readouterr()
    assert eval.main([str(run), f"--data={home}/chats.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 2 + 2 + 5
    template.rename(home / "chat.jinja")
    assert sample.main([str(run), "--prompt=two", "--temperature=0"]) == 0
    assert capsys.readouterr().out == "<s><|user\ntwo|>\n<|assistant\nno\n"
    assert sample.main([str(run), "--prompt=two", "--system=one", "--max-tokens=1"]) == 0
    assert capsys.readouterr().out.startswith("<s><|system\none|>\n<|user\ntwo|>\n")

    assert export.main([str(run), str(out)]) == 0
    # The second answer was learnt only after the first turn, and the last line no longer fits beside both.
    for model in run, out:
        monkeypatch.setattr("sys.stdin", io.StringIO(f"two\n\nthree\n{'one ' * 8}\n"))
        assert sample.main([str(model), "--temperature=0", "--max-tokens=20"]) == 0
        assert capsys.readouterr().out.startswith("no\n\\x1b[2J\n")
    assert "forgets the oldest turn" in caplog.text
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [1, 3]
    pipeline = transformers.pipeline("text-generation", str(out), device="cpu")
    assert pipeline.tokenizer.chat_template == PLAIN
    (answer,) = pipeline(chat("one"), max_new_tokens=20, do_sample=False)
    assert answer["generated_text"][-1]["content"].removesuffix("|>") == "yes"
