_target_: shardtrain.optim.came.CAME
lr: ${from_scratch:3.0e-4}
weight_decay: 0.1
betas: [0.9, 0.999, 0.9999]  # for the update, the squared gradient and the instability
eps: [1.0e-30, 1.0e-16]  # added to the squared gradient and to the instability
d: 1.0  # the largest RMS of an update
