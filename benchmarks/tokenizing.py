"""Is memory flat as the input grows, and what does streaming cost beside the bare tokenizer?

    python benchmarks/tokenizing.py memory --megabytes 100 1000 --tokenizer bytes
    python benchmarks/tokenizing.py speed

`memory` writes its inputs to the temporary folder, and needs three times the largest size there.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers

from shardtrain.data.corpus import prepare
from shardtrain.data.examples import ModelInfo
from shardtrain.data.files import standard_library
from shardtrain.data.settings import TextSettings
from shardtrain.tasks.causal_lm import CausalLM

FORMATS = ("txt", "jsonl", "json", "csv", "parquet")
MAX_MEMORY_GROWTH = 1.2
MAX_TIME_RATIO = 1.25


def paragraphs(megabytes: int) -> Iterator[list[str]]:
    """A megabyte at a time of invented words, a few common and most rare, with no line breaks."""
    generator = np.random.default_rng(0)
    letters = generator.integers(ord("a"), ord("z") + 1, (1 << 20, 12), dtype=np.uint8)
    letters[np.arange(12) >= generator.integers(3, 13, (len(letters), 1))] = 0
    letters[:, 0] = ord(" ")
    for _ in range(megabytes):
        words = letters[(len(letters) ** generator.random(200_000)).astype(np.int64)]
        text = words[words > 0].tobytes().decode()[:1_000_000]
        yield [text[start : start + 2000] for start in range(0, len(text), 2000)]


def write_input(path: Path, megabytes: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        # The default row groups hold a million rows, so there is only one: the hardest case for a reader.
        texts = pyarrow.chunked_array(map(pyarrow.array, paragraphs(megabytes)))
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)
        return
    start, each, end = {
        ".txt": ("", "{}", ""),
        ".jsonl": ("", '{{"text": "{}"}}\n', ""),
        ".json": ("[", '{{"text": "{}"}},', json.dumps({"text": "end"}) + "]"),
        ".csv": ("text\n", "{}\n", ""),
    }[path.suffix]
    with path.open("w") as file:
        file.write(start)
        for texts in paragraphs(megabytes):
            file.writelines(map(each.format, texts))
        file.write(end)


def peak_of_preparing(path: Path, tokenizer: str) -> tuple[float, float]:
    """Peak resident megabytes, and CPU seconds."""
    os.environ["SHARDTRAIN_CACHE"] = str(path.parent / "cache")
    prepare(TextSettings(path=path, tokenizer=tokenizer), CausalLM(), ModelInfo(50257))
    # Unlike ru_maxrss, this does not start from the parent's figure.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return int(peak.split()[1]) * 1024 / 1e6, time.process_time()


def memory(sizes: list[int], formats: list[str], tokenizer: str) -> bool:
    growths = []
    spawn = multiprocessing.get_context("spawn")
    for format in formats:
        peaks = []
        for megabytes in sizes:
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
            ):
                path = Path(folder, f"input.{format}")
                fresh.submit(write_input, path, megabytes).result()
                peak, seconds = fresh.submit(peak_of_preparing, path, tokenizer).result()
            print(
                f"{format:8} {tokenizer} {megabytes:5} MB: peak {peak:4.0f} MB, {seconds:6.1f} CPU s",
                flush=True,
            )
            peaks.append(peak)
        growths.append(peaks[-1] / peaks[0])
    print(f"Memory grew at most {max(growths):.2f}× (target: {MAX_MEMORY_GROWTH}×).")
    return max(growths) <= MAX_MEMORY_GROWTH


def speed(rounds: int) -> bool:
    """The default corpus from disk into a cold cache, against the library on files already in memory."""
    texts = [file.read_text("utf-8", "replace") for file in standard_library()]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDTRAIN_CACHE"] = folder
        prepare(TextSettings(), CausalLM(), ModelInfo(50257)).save_tokenizer(folder)
        ours, bare = [], []
        for number in range(rounds):
            os.environ["SHARDTRAIN_CACHE"] = f"{folder}/{number}"
            start = time.process_time()
            prepare(TextSettings(tokenizer=folder), CausalLM(), ModelInfo())
            middle = time.process_time()
            library = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
            np.concatenate([encoding.ids for encoding in library.encode_batch_fast(texts)])
            ours.append(middle - start)
            bare.append(time.process_time() - middle)
    ratio = min(ours) / min(bare)
    print(
        f"{sum(map(len, texts)) / 1e6:.1f} MB: {min(ours):.1f} CPU s, against {min(bare):.1f} for the bare "
        f"tokenizer: {ratio:.2f}× (target: {MAX_TIME_RATIO}×)."
    )
    return ratio <= MAX_TIME_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["memory", "speed"])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.what == "speed":
        return 0 if speed(options.rounds) else 1
    return 0 if memory(options.megabytes, options.formats, options.tokenizer) else 1


if __name__ == "__main__":
    raise SystemExit(main())
