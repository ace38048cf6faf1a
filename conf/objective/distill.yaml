# Learns to predict each next token as a frozen teacher does.
_target_: shardtrain.tasks.distill.Distill
teacher: null
beta: 0.0
temperature: 1.0
ce_weight: 0.0
on_policy: false
