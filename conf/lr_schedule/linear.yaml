_target_: shardtrain.optim.schedules.Linear
warmup_steps: 10
warmup_ratio: null  # a share of the run, in place of warmup_steps
min_ratio: 0.1  # the share of optimizer.lr left at the last step
