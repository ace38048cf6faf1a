# Trains a head of one output to score the chosen answer of a pair above the rejected one.
_target_: shardtrain.tasks.reward.Reward
