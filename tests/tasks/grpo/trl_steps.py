"""Runs in TRL's own environment, on given completions. It prints each step's loss and gradient."""

import json
import sys

import datasets
import rewards
import torch
import transformers
import trl


def steps(folder, records, batches, group_size, rate, settings):
    remaining, gradients = iter(batches), []

    def given(prompts, trainer):
        prompt_ids, completion_ids = map(list, zip(*next(remaining), strict=True))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    class KeepsGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append({name: p.grad.tolist() for name, p in model.named_parameters()})

    arguments = trl.GRPOConfig(
        per_device_train_batch_size=len(batches[0]),
        num_generations=group_size,
        shuffle_dataset=False,
        max_steps=3,
        learning_rate=rate,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        logging_steps=1,
        save_strategy="no",
        use_bias_correction_kl=False,
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], **settings},
    )
    trainer = trl.GRPOTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        reward_funcs=[rewards.matches, rewards.sometimes],
        args=arguments,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        rollout_func=given,
        callbacks=[KeepsGradients()],
    )
    trainer.train()
    return [line for line in trainer.state.log_history if "grad_norm" in line], gradients[0]


if __name__ == "__main__":
    print(json.dumps([steps(*case) for case in json.load(sys.stdin)]))
