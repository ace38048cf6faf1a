# Learns from pairs of a chosen and a rejected answer, against a reference.
_target_: shardtrain.tasks.dpo.DPO
beta: 0.1
loss: sigmoid
label_smoothing: 0.0
sft_weight: 0.0
reference: null
