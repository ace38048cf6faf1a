# @package _global_
# GPT-2 small from scratch, in a run short enough for two CPU cores. gpt2_pretrain is the full-length one.
model:
  num_layers: 12
  num_heads: 12
  width: 768
  context_length: 1024
  vocab_size: 50257
data:
  window: 128
parallel:
  zero: 2
trainer:
  steps: 36
  batch_size: 4
  precision: fp16
  eval_samples: 32
optimizer:
  lr: ${from_scratch:6.0e-4}
lr_schedule:
  warmup_steps: 5
