_target_: shardtrain.optim.sgd.SGD
lr: ${from_scratch:0.3}
weight_decay: 0.0  # added to the gradient, as in torch.optim.SGD
momentum: 0.0
nesterov: false
