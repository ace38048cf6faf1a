"""A folder with no weights can be pre-trained, and is fine-tuned only on request."""

import pytest

from models.hf.tiny import fine_tuning, run_in, save_tiny, write_text
from shardtrain.core.errors import Refusal


class Accepted(Exception):
    pass


def accept(*arguments, **options):
    raise Accepted


def test_which_runs_may_start_from_random_weights(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setattr("shardtrain.cli.hydra_job.run_job", accept)
    save_tiny(base := tmp_path / "base", "qwen2")

    def start(words):
        run_in(tmp_path / "run", *fine_tuning(base, write_text(tmp_path)), *words.split())

    with pytest.raises(Refusal, match="has weights"):
        start("checkpoint.from_scratch=true")
    (base / "model.safetensors").unlink()
    (pairs := tmp_path / "pairs.jsonl").write_text('{"q": "one", "a": "two"}\n')
    answers = f"data.path={pairs} data.prompt_field=q data.completion_field=a"
    for words in "lora.rank=2", "+recipe=finetune", answers:
        with pytest.raises(Refusal, match="nothing to fine-tune"):
            start(words)
    for words in "", "+recipe=finetune lora.rank=2 checkpoint.from_scratch=true":
        with pytest.raises(Accepted):
            start(words)
    assert "starts from random ones" in caplog.text + capsys.readouterr().err
