_target_: shardtrain.optim.adamw.AdamW
lr: 1.0e-3
weight_decay: 0.1
betas: [0.9, 0.95]
eps: 1.0e-8
bias_correction: true  # false trains as BERT and DeBERTa do
