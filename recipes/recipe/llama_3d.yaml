# @package _global_
# Llama 2 7B over data, tensor and pipeline axes: 2T tokens in steps of 4,194,304. It needs 8 ranks.
defaults:
  - override /model: llama
model:
  num_layers: 32
  num_heads: 32
  width: 4096
  mlp_width: 11008
  context_length: 4096
  vocab_size: 32000
data:
  window: 4096
parallel:
  dp: 2
  tp: 2
  pp: 2
  zero: 1
  sequence: true
trainer:
  steps: 476837
  batch_size: 1024
  precision: bf16
  recompute: true
optimizer:
  lr: ${from_scratch:3.0e-4}
  weight_decay: 0.1
  eps: 1.0e-5
lr_schedule:
  warmup_steps: 2000
  min_ratio: 0.1
