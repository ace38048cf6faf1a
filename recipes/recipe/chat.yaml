# @package _global_
# Fine-tunes a Hugging Face model on conversations. Give model.pretrained and data.path.
# A base model also needs data.chat_template.
model:
  pretrained: ""  # required; ??? would not replace the base's null
data:
  chat: true
  window: 1024
parallel:
  zero: 2
trainer:
  epochs: 1
  batch_size: 16
  precision: auto  # bf16 on a GPU that has it, and otherwise fp32
  eval_every: 50
checkpoint:
  from_scratch: false  # refuses a model whose weights are missing
  every: 100
optimizer:
  weight_decay: 0.0
lr_schedule:
  warmup_ratio: 0.03
