# @package _global_
# nanoGPT's character-level run for a CPU. Give Tiny Shakespeare as data.path.
model:
  num_layers: 4
  num_heads: 4
  width: 128
  context_length: 64
data:
  tokenizer: chars
  window: 64
  val_split: tail
  val_fraction: 0.1
trainer:
  steps: 2000
  batch_size: 12
  eval_samples: null
optimizer:
  lr: ${from_scratch:1.0e-3}
  betas: [0.9, 0.99]
  weight_decay: 0.1
lr_schedule:
  warmup_steps: 100
  min_ratio: 0.1
