_target_: shardtrain.optim.adafactor.Adafactor
lr: ${from_scratch:3.0e-2}  # relative to each parameter's RMS, and capped at 1 / sqrt(update)
weight_decay: 0.0
beta2_decay: -0.8
eps: [1.1920928955078125e-7, 1.0e-3]  # floors for the gradient's RMS (fp32's epsilon) and the parameter's
d: 1.0  # the largest RMS of an update
