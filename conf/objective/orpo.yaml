# Fine-tunes on the chosen answers and learns from the pairs at once, with no reference.
_target_: shardtrain.tasks.orpo.ORPO
beta: 0.1
