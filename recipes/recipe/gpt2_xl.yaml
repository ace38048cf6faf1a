# @package _global_
# GPT-2 1558M with llm.c's settings: 32,000 steps of 1,048,576 tokens.
model:
  num_layers: 48
  num_heads: 25
  width: 1600
  context_length: 1024
  vocab_size: 50257
data:
  window: 1024
parallel:
  zero: 1
trainer:
  steps: 32000
  batch_size: 1024
  precision: bf16
  eval_every: 250
  eval_samples: 2560
checkpoint:
  every: 2000
optimizer:
  lr: ${from_scratch:6.0e-4}
  weight_decay: 0.1
lr_schedule:
  warmup_steps: 700
  min_ratio: 0.1
