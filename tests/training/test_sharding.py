"""cuDNN plans its attention for each new length, so it is on only where rows have one length."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from shardtrain.run import builders
from shardtrain.training.sharding import build_mesh, freeze
from support.runs import request_for

TINY = "model.num_layers=1 model.num_heads=2 model.width=8 data.seq_len=16 data.tokenizer=bytes"
RECORDS = "data.path=records.jsonl data.prompt_field=prompt data.completion_field=completion"


@pytest.mark.parametrize(
    ("overrides", "has_corpus", "stays_on"),
    [
        pytest.param("data.path=text.txt", True, True, id="a stream"),
        pytest.param("data.path=text.txt data.isolate=true", True, False, id="isolated documents"),
        pytest.param("data.path=text.txt", False, False, id="sample and predict"),
        pytest.param(RECORDS, True, False, id="records"),
        pytest.param(f"{RECORDS} data.pad=true", True, True, id="padded records"),
        pytest.param(f"{RECORDS} data.pad=true generation.metrics=[exact_match]", True, False, id="answers"),
    ],
)
def test_cudnn_is_decided_before_the_first_pass(tmp_path, monkeypatch, overrides, has_corpus, stays_on):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("to be or not to be " * 40)
    (tmp_path / "records.jsonl").write_text(
        "".join(f'{{"prompt": "a{n}", "completion": "b"}}\n' for n in range(40))
    )
    request = request_for(f"{TINY} model.vocab_size=512 trainer.device=cpu {overrides}".split())
    built = builders.build_model(request)
    request = request if has_corpus else replace(request, corpus=None)
    with mock.patch.object(torch.backends.cuda, "enable_cudnn_sdp") as enable:
        freeze(request, *built, build_mesh(request), torch.device("cpu"))
    assert enable.call_args_list == ([] if stays_on else [mock.call(False)])
