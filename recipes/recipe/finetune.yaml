# @package _global_
# Fine-tunes a Hugging Face model. Give model.pretrained and data.path, and for records their fields.
model:
  pretrained: ""  # required; ??? would not replace the base's null
data:
  window: 512
parallel:
  zero: 2
trainer:
  epochs: 3
  batch_size: 16
  precision: auto  # bf16 on a GPU that has it, and otherwise fp32
  eval_every: 50
checkpoint:
  from_scratch: false  # refuses a model whose weights are missing
  every: 100
optimizer:
  weight_decay: 0.0
lr_schedule:
  warmup_steps: 5
