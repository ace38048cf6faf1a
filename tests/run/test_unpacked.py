"""A run whose model could not keep packed records apart goes on unpacked, even once the model can."""

import json
import shutil
from pathlib import Path

from run.runs import step_folder, updates

NET = """
from torch import nn

class Bigram(nn.Embedding):
    def __init__(self):
        super().__init__(256, 256)

    def forward(self, input_ids{more}):
        return super().forward(input_ids)
"""
RUN = (
    "model=custom model._target_=bigram.Bigram data.path=sums.jsonl data.prompt_field=q "
    "data.completion_field=a data.tokenizer=bytes data.pack=true data.seq_len=24 trainer.batch_size=4 "
    "trainer.steps=4 trainer.device=cpu checkpoint.every=2 hydra.run.dir=run"
)


def test_it_goes_on_as_it_began(command):
    records = ({"q": f"{n}+1=", "a": str(n + 1)} for n in range(80))
    Path("sums.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    Path("bigram.py").write_text(NET.format(more=""))
    assert "records are not packed" in command(RUN)
    unbroken = updates("run")
    shutil.rmtree(step_folder("run", 4))
    Path("bigram.py").write_text(NET.format(more=", document_ids=None"))
    assert "began without packing" in command("resume run model._target_=bigram.Bigram")
    assert updates("run") == unbroken
