"""Trains a model of transformers' on one GPU, with peft and Liger, on the batches that shardtrain gets.

With `--save CONFIG FOLDER`, it writes a model of random weights for both to start from.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from worker import adamw

from shardtrain.data.text.vocabularies import bytes_tokenizer

IGNORED = -100


def save(config, folder):
    torch.manual_seed(0)
    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**json.loads(config))
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    # A CPU would take minutes to draw billions of weights.
    model.to_empty(device="cuda").tie_weights()
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(*((0, 0.02) if weight.ndim > 1 else (1, 0)))
    model.save_pretrained(folder, max_shard_size="4GB")
    bytes_tokenizer().save(folder)


def build_model(job):
    """LoRA runs wholly in bf16, which is peft's fastest. A full fine-tune has fp32 weights and autocast."""
    loader, rank = transformers.AutoModelForCausalLM, job["lora_rank"]
    if job["trainer"] == "liger":
        from liger_kernel.transformers import AutoLigerKernelForCausalLM

        loader = AutoLigerKernelForCausalLM
    model = loader.from_pretrained(job["pretrained"], dtype=torch.bfloat16 if rank else torch.float32).cuda()
    if rank:
        import peft

        adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    return model.train()


def samples_of(job):
    """The inputs and the targets of each."""
    if not job["records"]:
        tokens = torch.from_numpy(np.load(job["tokens"]).astype(np.int64))
        return [(row[:-1], row[1:]) for row in tokens.unfold(0, job["seq_len"] + 1, job["seq_len"])]
    samples, end = [], bytes_tokenizer().end_of_text_id
    for record in map(json.loads, Path(job["records"]).read_text().splitlines()):
        prompt, completion = (list(record[field].encode()) for field in ("prompt", "completion"))
        targets = [IGNORED] * (len(prompt) - 1) + [*completion, end]
        samples.append((torch.tensor(prompt + completion), torch.tensor(targets)))
    return samples


def micro_batches(samples, job):
    """Samples of like length share one, so that they pad each other little."""
    samples, size = sorted(samples, key=lambda sample: len(sample[0])), job["batch_size"] // job["passes"]
    for first in range(0, len(samples), size):
        inputs, targets = zip(*samples[first : first + size], strict=True)
        yield pad_sequence(inputs, True), pad_sequence(targets, True, IGNORED)


def train(job):
    if job["records"]:
        # It gains from this as shardtrain does: cuDNN would plan its attention for each new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model, samples, size, folder = build_model(job), samples_of(job), job["batch_size"], Path(job["folder"])
    optimizer = adamw(model)
    steps = [list(micro_batches(samples[n * size : (n + 1) * size], job)) for n in range(job["steps"])]
    for batches in steps:
        started, total = time.perf_counter(), 0
        counts = [int((targets != IGNORED).sum()) for _, targets in batches]
        for batch, count in zip(batches, counts, strict=True):
            inputs, targets = (each.pin_memory().cuda(non_blocking=True) for each in batch)
            with torch.autocast("cuda", torch.bfloat16, enabled=not job["lora_rank"]):
                mean = model(input_ids=inputs, labels=targets, shift_labels=targets, use_cache=False).loss
            (loss := mean * (count / sum(counts))).backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        line = {"loss": total.item(), "step_seconds": time.perf_counter() - started}
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
    (folder / "summary.json").write_text(
        json.dumps({"peak_memory_bytes": [torch.cuda.max_memory_allocated()]})
    )


if __name__ == "__main__":
    if sys.argv[1] == "--save":
        save(*sys.argv[2:])
    else:
        train(json.loads(sys.argv[1]))
