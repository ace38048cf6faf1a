"""A header, records and run folders for the tests to report on."""

import json
from dataclasses import replace

from shardtrain.report.records import RunHeader, StepRecord
from shardtrain.report.run_files import write_summary


def header(run_dir, **changes):
    memory = {"weights": (248_879_616, 0), "gradients": (0, 248_879_616), "masters": (0, 248_879_616)}
    plain = RunHeader("gpt2", "dp 2, ZeRO-2", "fp16", "cpu", ["native"], 124_439_808, memory, 1, 3, run_dir)
    return replace(plain, **changes)


def record(step, **changes):
    return replace(StepRecord(step, 10 / step, 1.5, 12, 65536.0, False, 1e-3, 512, 0.25), **changes)


def run_folder(folder, lines, **summary):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    if summary:
        write_summary(folder, summary)
    return folder
