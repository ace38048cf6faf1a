# @package _global_
# Reinforcement learning on a fine-tuned model's own completions. Give data.path, objective.rewards, and
# model.pretrained or checkpoint.init_from.
defaults:
  - chat
  - override /objective: grpo
  - _self_
trainer:
  batch_size: 8  # prompts, each with objective.group_size completions
  eval_samples: 64
