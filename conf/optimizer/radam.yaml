_target_: shardtrain.optim.radam.RAdam
lr: ${from_scratch:3.0e-3}
weight_decay: 0.1
betas: [0.9, 0.95]
eps: 1.0e-8
decoupled_weight_decay: true  # false adds the decay to the gradient
