# Learns from single answers whose `label` says that they are good or bad, against a reference.
_target_: shardtrain.tasks.kto.KTO
beta: 0.1
desirable_weight: 1.0
undesirable_weight: 1.0
reference: null
