# Learns from pairs by their mean log-probabilities, with no reference.
_target_: shardtrain.tasks.simpo.SimPO
beta: 2.0
gamma: 0.5
