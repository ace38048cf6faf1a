_target_: shardtrain.optim.schedules.Constant
warmup_steps: 0
