seed: 0
parallel:
  dp: auto
  tp: 2
  pp: 1
  zero: 1
  replicas: 1
  sequence: false
  schedule: 1f1b
  virtual_stages: auto
  bucket_size: 8388608
trainer:
  steps: 2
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
  profile: false
  eval_every: 500
  eval_samples: 256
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
checkpoint:
  every: 1000
  keep: 3
  resume: null
param_groups: []
loggers: []
model:
  _target_: shardtrain.models.llama.Llama
  num_layers: 2
  num_heads: 2
  width: 8
  context_length: 24
  vocab_size: 270
  dropout: 0.0
  pretrained: null
  num_kv_heads: 1
  mlp_width: 16
  rope_theta: 10000.0
  norm_eps: 1.0e-05
  tie_embeddings: false
data:
  path: words.txt
  val_path: null
  val_fraction: 0.1
  tokenizer: null
  text_field: text
  prompt_field: null
  completion_field: null
  template: '{prompt}{completion}'
  pack: false
  encoding: null
  seq_len: 24
  shuffle: true
optimizer:
  _target_: shardtrain.optim.adamw.AdamW
  lr: 0.02
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  bias_correction: true
lr_schedule:
  _target_: shardtrain.optim.schedules.Constant
  warmup_steps: 0
