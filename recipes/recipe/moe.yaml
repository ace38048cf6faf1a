# @package _global_
# A small mixture of experts from scratch. parallel.ep=2 deals its experts out to two ranks.
defaults:
  - override /model: llama
model:
  num_layers: 4
  num_heads: 4
  width: 128
  mlp_width: 256
  num_experts: 8
  experts_per_token: 2
  context_length: 128
data:
  window: 128
  tokenizer: bytes
trainer:
  steps: 200
  batch_size: 16
optimizer:
  lr: ${from_scratch:3.0e-3}
lr_schedule:
  warmup_steps: 20
