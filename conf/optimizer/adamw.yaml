_target_: shardtrain.optim.adamw.AdamW
lr: ${from_scratch:1.0e-3}  # a pretrained model gets a lower rate
weight_decay: 0.1
betas: [0.9, 0.95]
eps: 1.0e-8
bias_correction: true  # false trains as BERT and DeBERTa do
