seed: 0
parallel:
  dp: 2
  tp: 1
  pp: 1
  zero: 3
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
  _target_: shardtrain.models.foreign.build
  pretrained: models/tiny/qwen2
  vocab_size: 256
  context_length: 48
  dropout: 0.0
  config: '{"architectures": ["Qwen2ForCausalLM"], "attention_dropout": 0.3, "bos_token_id":
    255, "dtype": "float32", "eos_token_id": 255, "hidden_act": "silu", "hidden_size":
    8, "initializer_range": 0.2, "intermediate_size": 8, "layer_types": ["full_attention",
    "full_attention"], "max_position_embeddings": 48, "max_window_layers": 28, "model_type":
    "qwen2", "num_attention_heads": 2, "num_hidden_layers": 2, "num_key_value_heads":
    1, "pad_token_id": null, "rms_norm_eps": 1e-06, "rope_parameters": {"rope_theta":
    10000.0, "rope_type": "default"}, "sliding_window": null, "tie_word_embeddings":
    true, "transformers_version": "5.27.1", "use_cache": true, "use_sliding_window":
    false, "vocab_size": 256}'
data:
  path: words.txt
  val_path: null
  val_fraction: 0.1
  tokenizer: models/tiny/qwen2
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
