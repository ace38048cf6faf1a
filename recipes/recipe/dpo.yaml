# @package _global_
# Teaches a fine-tuned model to prefer `chosen` answers to `rejected` ones. Give data.path, and
# model.pretrained or checkpoint.init_from. It suits objective=simpo, orpo and kto too.
defaults:
  - chat
  - override /objective: dpo
  - _self_
lr_schedule:
  warmup_ratio: 0.1
