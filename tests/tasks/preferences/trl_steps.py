"""Runs in TRL's own environment. For each case it prints the loss and the gradient's norm of each step."""

import json
import sys

import datasets
import torch
import transformers
import trl
from trl.experimental import cpo, orpo

TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "simpo": (cpo.CPOTrainer, cpo.CPOConfig),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig),
}
# KTO's trainer shuffles its data whatever the sampler.
datasets.Dataset.shuffle = lambda self, **_: self


def steps(objective, folder, records, batch_size, rate, settings):
    kind, config = TRAINERS[objective]
    auto = "AutoModelForSequenceClassification" if objective == "reward" else "AutoModelForCausalLM"
    arguments = config(
        per_device_train_batch_size=batch_size,
        max_steps=3,
        learning_rate=rate,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        logging_steps=1,
        save_strategy="no",
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], **settings},
        train_sampling_strategy="sequential",
    )
    trainer = kind(
        model=getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    trainer.train()
    return [line for line in trainer.state.log_history if "grad_norm" in line]


if __name__ == "__main__":
    print(json.dumps([steps(*case) for case in json.load(sys.stdin)]))
