_target_: shardtrain.optim.schedules.Constant
warmup_steps: 0
warmup_ratio: null  # a share of the run, in place of warmup_steps
