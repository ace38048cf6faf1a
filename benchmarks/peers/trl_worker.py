"""Runs TRL's trainers on the records, order and optimizer settings that shardtrain gets."""

import json
import resource
import sys
import time
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from rewards import GROUP_SIZE, MAX_TOKENS, characters
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer


class Logger(TrainerCallback):
    def __init__(self, file):
        self.file, self.started, self.owed = file, 0.0, 0.0

    def on_step_begin(self, *args, **kwargs):
        self.started, self.owed = time.perf_counter() - self.owed, 0.0

    def on_log(self, *args, logs, **kwargs):
        if "loss" in logs:
            line = {"loss": float(logs["loss"]), "step_seconds": time.perf_counter() - self.started}
            with self.file.open("a") as file:
                print(json.dumps(line), file=file)


class TimedDPOTrainer(DPOTrainer):
    """Its pass over the reference counts towards the first step, as shardtrain's does."""

    def _precompute_ref_logps(self, *args):
        started = time.perf_counter()
        dataset = super()._precompute_ref_logps(*args)
        (logger,) = (each for each in self.callback_handler.callbacks if isinstance(each, Logger))
        logger.owed += time.perf_counter() - started
        return dataset


def main():
    job = json.loads(sys.argv[1])
    folder, cuda = Path(job["folder"]), job["cuda"]
    records = list(map(json.loads, Path(job["records"]).read_text().splitlines()))
    group = 1
    if job["objective"] == "dpo":
        # Scoring the reference beforehand spares it a second model.
        trainer, settings = (
            TimedDPOTrainer,
            partial(DPOConfig, precompute_ref_log_probs=True, max_length=None),
        )
    elif job["objective"] == "grpo":
        trainer, group = partial(GRPOTrainer, reward_funcs=characters), GROUP_SIZE
        settings = partial(GRPOConfig, num_generations=group, max_completion_length=MAX_TOKENS)
        settings = partial(settings, shuffle_dataset=False)
    else:
        trainer, settings = SFTTrainer, partial(SFTConfig, max_length=512)
        records = [{"prompt": record["question"], "completion": record["answer"]} for record in records]
    # On a CPU one record a pass is its fastest setting, since nothing is padded. Recomputation is off.
    records_a_pass = job["batch_size"] if cuda else 1
    config = settings(
        output_dir=folder / "trl",
        max_steps=job["steps"],
        per_device_train_batch_size=records_a_pass * group,
        gradient_accumulation_steps=job["batch_size"] // records_a_pass,
        train_sampling_strategy="sequential",
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=cuda,
        use_cpu=not cuda,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rank, loading = job["lora_rank"], {}
    if job["quantized"]:
        dtype = torch.bfloat16 if cuda else torch.float32
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        loading = {"quantization_config": nf4, "device_map": "cuda" if cuda else "cpu"}
    trainer(
        AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, **loading),
        args=config,
        train_dataset=Dataset.from_list(records),
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None,
        callbacks=[Logger(folder / "metrics.jsonl")],
    ).train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if cuda else resident
    (folder / "summary.json").write_text(json.dumps({"peak_memory_bytes": [peak]}))


if __name__ == "__main__":
    main()
