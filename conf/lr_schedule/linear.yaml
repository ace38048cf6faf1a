_target_: shardtrain.optim.schedules.Linear
warmup_steps: 10
min_ratio: 0.1  # the share of optimizer.lr left at the last step
