# Text is learnt by causal_lm, and with data=custom the model returns its own loss.
# For an Objective of your own, set _target_ and pass its arguments with +objective.NAME=VALUE.
_target_: null
