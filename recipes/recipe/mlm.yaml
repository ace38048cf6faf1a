# @package _global_
# Goes on with an encoder's pre-training, on your text. Give model.pretrained and data.path.
defaults:
  - override /objective: masked_lm
  - override /lr_schedule: linear
model:
  pretrained: ""  # required; ??? would not replace the base's null
  dropout: 0.1
data:
  window: 512
parallel:
  zero: 2
trainer:
  steps: 1000
  batch_size: 16
  precision: auto  # bf16 on a GPU that has it, and otherwise fp32
  attention_dropout: auto  # fused on a GPU in 16 bits, and otherwise the same on every layout
  eval_every: 200
checkpoint:
  from_scratch: false  # refuses a model whose weights are missing
  every: 200
optimizer:
  betas: [0.9, 0.999]
  weight_decay: 0.01
lr_schedule:
  warmup_ratio: 0.06
  min_ratio: 0.0
