# @package _global_
# DeBERTa's optimizer settings, for any model. Its code has Lookahead but leaves it off; k=5 turns it on.
defaults:
  - override /lr_schedule: linear
trainer:
  steps: 1000
  precision: fp16
optimizer:
  lr: ${from_scratch:5.0e-5}
  betas: [0.9, 0.999]
  eps: 1.0e-6
  weight_decay: 0.01
  bias_correction: false
lr_schedule:
  warmup_steps: 100
  min_ratio: 0.0
scaler:
  init_scale: 16384
  growth_interval: 250
lookahead:
  k: 5
  alpha: 0.5
