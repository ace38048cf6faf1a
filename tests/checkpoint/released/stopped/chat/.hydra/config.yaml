seed: 0
parallel:
  dp: auto
  tp: 1
  pp: 1
  zero: 2
  replicas: 1
  sequence: false
  schedule: 1f1b
  virtual_stages: auto
  bucket_size: auto
  cp: 1
  ep: 1
trainer:
  steps: null
  epochs: 1.0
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
  eval_every: 50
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
  rank: 2
  alpha: null
  dropout: 0.0
  targets:
  - q_proj
  - v_proj
  init_from: null
checkpoint:
  every: 100
  keep: 3
  keep_best: false
  resume: null
  init_from: null
  init_optimizer: false
param_groups: []
loggers: []
model:
  _target_: shardtrain.models.foreign.build
  pretrained: ./decoder
  vocab_size: 256
  context_length: 32
  dropout: 0.0
  config: '{"architectures": ["MistralForCausalLM"], "attention_dropout": 0.0, "bos_token_id":
    null, "dtype": "float32", "eos_token_id": 1, "head_dim": 4, "hidden_act": "silu",
    "hidden_size": 8, "initializer_range": 0.3, "intermediate_size": 4, "max_position_embeddings":
    32, "model_type": "mistral", "num_attention_heads": 2, "num_hidden_layers": 1,
    "num_key_value_heads": 1, "pad_token_id": null, "rms_norm_eps": 1e-06, "rope_parameters":
    {"rope_theta": 10000.0, "rope_type": "default"}, "sliding_window": 16, "tie_word_embeddings":
    true, "transformers_version": "5.27.1", "use_cache": true, "vocab_size": 256}'
  router_loss: null
data:
  path: ./chats.jsonl
  val_path: null
  val_fraction: 0.1
  tokenizer: ./decoder
  text_field: text
  prompt_field: null
  completion_field: null
  template: '{prompt}{completion}'
  pack: true
  encoding: null
  seq_len: 24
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
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  bias_correction: true
lr_schedule:
  _target_: shardtrain.optim.schedules.Cosine
  warmup_steps: null
  warmup_ratio: 0.03
  min_ratio: 0.1
