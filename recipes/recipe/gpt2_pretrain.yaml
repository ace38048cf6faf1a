# @package _global_
# GPT-2 124M with llm.c's settings: 18,865 steps of 524,288 tokens, which is FineWeb's 10B sample.
model:
  num_layers: 12
  num_heads: 12
  width: 768
  context_length: 1024
  vocab_size: 50257
data:
  window: 1024
parallel:
  zero: 1
trainer:
  steps: 18865
  batch_size: 512
  precision: bf16
  eval_every: 250
  eval_samples: 10240
checkpoint:
  every: 5000
optimizer:
  lr: ${from_scratch:6.0e-4}
  weight_decay: 0.1
lr_schedule:
  warmup_steps: 700
  min_ratio: 0.0
