"""`shardtrain predict` and transformers' batched `generate`. Each is timed once its model is loaded."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from running import PEER_ENVIRONMENT


def with_shardtrain(model, prompts, max_tokens):
    """The seconds, and each prompt's tokens."""
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        command = [sys.executable, "-m", "shardtrain", "predict", model, f"--data={data}", f"--out={out}"]
        log = _run([*command, f"generation.max_tokens={max_tokens}"], {}).stderr
        minutes, amount, unit = re.search(r"Predicting took (?:(\d+)m )?([\d.]+) ?(m?s)", log).groups("0")
        seconds = 60 * int(minutes) + float(amount) / (1000 if unit == "ms" else 1)
        return seconds, [json.loads(line)["prediction_ids"] for line in out.read_bytes().splitlines()]


def with_transformers(model, prompts, max_tokens):
    job = json.dumps([model, prompts, max_tokens])
    return json.loads(_run([sys.executable, __file__, job], PEER_ENVIRONMENT).stdout)


def _run(command, variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return sys.exit(f"{command[:4]} failed:\n{done.stderr[-4000:]}") if done.returncode else done


def _generate(name, prompts, max_tokens):
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    started, chats = time.perf_counter(), [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    written = model.generate(**batch.to(device), max_new_tokens=max_tokens, do_sample=False)
    rows, end = written[:, batch["input_ids"].size(1) :].tolist(), tokenizer.eos_token_id
    return time.perf_counter() - started, [row[: row.index(end) + 1] if end in row else row for row in rows]


if __name__ == "__main__":
    print(json.dumps(_generate(*json.loads(sys.argv[1]))))
