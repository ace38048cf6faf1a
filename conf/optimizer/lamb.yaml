_target_: shardtrain.optim.lamb.LAMB
lr: ${from_scratch:2.0e-2}  # the share of its own norm that each parameter moves
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-6
