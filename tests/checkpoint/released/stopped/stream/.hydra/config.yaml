seed: 0
parallel:
  dp: auto
  tp: 1
  pp: 1
  zero: 1
  replicas: 1
  sequence: false
  schedule: 1f1b
  virtual_stages: auto
  bucket_size: auto
  cp: 1
  ep: 1
trainer:
  steps: 5
  epochs: null
  tokens: null
  batch_size: 4
  micro_batch_size: auto
  precision: fp32
  offload: none
  offload_params: false
  offload_dir: null
  device: cpu
  kernels: auto
  recompute: false
  compile: false
  deterministic: false
  attention_dropout: exact
  profile: false
  eval_every: 1
  eval_samples: null
  patience: null
  max_skipped: 10
  timeout: 1800.0
  max_restarts: 0
clip:
  max_norm: 1.0
  norm_type: 2.0
  value: null
scaler:
  init_scale: 65536.0
  growth_interval: 1000
  hysteresis: 0
  min_scale: 1.0
  max_scale: 16777216.0
lookahead:
  k: 0
  alpha: 0.5
lora:
  rank: 0
  alpha: null
  dropout: 0.0
  targets: null
  init_from: null
checkpoint:
  every: 1000
  keep: 3
  keep_best: true
  resume: null
  init_from: null
  init_optimizer: false
param_groups: []
loggers: []
model:
  _target_: shardtrain.models.gpt2.GPT2
  num_layers: 1
  num_heads: 1
  width: 4
  context_length: 32
  vocab_size: null
  dropout: 0.1
  pretrained: null
  router_loss: null
data:
  path: ./words.txt
  val_path: null
  val_fraction: 0.1
  tokenizer: chars
  text_field: text
  prompt_field: null
  completion_field: null
  template: '{prompt}{completion}'
  pack: false
  encoding: null
  seq_len: 8
  shuffle: true
  messages_field: null
  chat_template: null
  format: null
  token_dtype: null
  quoting: null
  isolate: null
  label_field: null
  regression: null
  pad: null
  version: 2
  dataset: null
  subset: null
  split: null
  val_split: null
  revision: null
  sources: null
objective:
  _target_: shardtrain.objectives.built_in.CausalLM
optimizer:
  _target_: shardtrain.optim.adamw.AdamW
  lr: 0.05
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  bias_correction: true
lr_schedule:
  _target_: shardtrain.optim.schedules.Cosine
  warmup_steps: 2
  warmup_ratio: null
  min_ratio: 0.1
