# Samples a group of completions for each prompt, and learns from those that the rewards put above the rest.
_target_: shardtrain.tasks.grpo.GRPO
rewards: []
group_size: 8
beta: 0.0
clip: 0.2
iterations: 1
reference: null
