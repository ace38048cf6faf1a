# @package _global_
# The main job in miniature: seconds on a laptop.
model:
  num_layers: 4
  num_heads: 4
  width: 64
  context_length: 256
  vocab_size: 1024
data:
  window: 64
parallel:
  zero: 2
trainer:
  steps: 60
  batch_size: 12
  precision: fp16
  eval_samples: 96
lr_schedule:
  warmup_steps: 5
