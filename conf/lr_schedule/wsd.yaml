_target_: shardtrain.optim.schedules.WSD
warmup_steps: 10
warmup_ratio: null  # a share of the run, in place of warmup_steps
min_ratio: 0.1  # the share of optimizer.lr left at the last step
decay_fraction: 0.2  # the share of the run, at its end, over which the rate falls
