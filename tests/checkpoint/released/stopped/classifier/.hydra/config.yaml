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
  eval_every: 200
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
  every: 200
  keep: 3
  keep_best: false
  resume: null
  init_from: null
  init_optimizer: false
param_groups: []
loggers: []
model:
  _target_: shardtrain.models.specs.heads.ClassifierSpec
  pretrained: ./encoder
  vocab_size: 9
  context_length: 16
  dropout: 0.1
  config: '{"add_cross_attention": false, "architectures": ["BertForMaskedLM"], "attention_probs_dropout_prob":
    0.1, "bos_token_id": null, "classifier_dropout": null, "dtype": "float32", "eos_token_id":
    null, "hidden_act": "gelu", "hidden_dropout_prob": 0.1, "hidden_size": 4, "initializer_range":
    0.3, "intermediate_size": 4, "is_decoder": false, "layer_norm_eps": 1e-12, "max_position_embeddings":
    16, "model_type": "bert", "num_attention_heads": 1, "num_hidden_layers": 1, "pad_token_id":
    0, "tie_word_embeddings": true, "transformers_version": "5.27.1", "type_vocab_size":
    2, "use_cache": true, "vocab_size": 9, "shardtrain_head": "classification"}'
  router_loss: null
  pretrained_classes: null
  classes: null
data:
  path: ./labelled.csv
  val_path: null
  val_fraction: 0.1
  tokenizer: ./encoder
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
  label_field: label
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
  _target_: shardtrain.objectives.classification.Classification
optimizer:
  _target_: shardtrain.optim.sgd.SGD
  lr: 0.1
  weight_decay: 0.01
  momentum: 0.0
  nesterov: false
lr_schedule:
  _target_: shardtrain.optim.schedules.Linear
  warmup_steps: null
  warmup_ratio: 0.1
  min_ratio: 0.0
