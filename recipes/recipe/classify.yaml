# @package _global_
# Fine-tunes a Hugging Face model to predict a label. Give model.pretrained and data.path,
# and data.text_field and data.label_field unless the fields are called text and label.
defaults:
  - override /objective: classification
  - override /lr_schedule: linear
model:
  pretrained: ""  # required; ??? would not replace the base's null
  dropout: 0.1
parallel:
  zero: 2
trainer:
  epochs: 3
  batch_size: 16
  precision: auto  # bf16 on a GPU that has it, and otherwise fp32
  attention_dropout: auto  # fused on a GPU in 16 bits, and otherwise the same on every layout
  eval_every: 200
  eval_samples: null  # all of them
checkpoint:
  from_scratch: false  # refuses a model whose weights are missing
  every: 200
optimizer:
  betas: [0.9, 0.999]
  weight_decay: 0.01
lr_schedule:
  warmup_ratio: 0.1
  min_ratio: 0.0
