_target_: shardtrain.optim.muon.Muon
lr: ${from_scratch:3.0e-3}
weight_decay: 0.1
momentum: 0.95
nesterov: true
ns_steps: 5
adjust_lr_fn: match_rms_adamw  # lets one lr suit both kinds of parameter; or original
orthogonalize_experts: true  # false leaves a mixture's experts to AdamW
# For embeddings, the head and vectors, which take AdamW.
betas: [0.9, 0.95]
eps: 1.0e-8
