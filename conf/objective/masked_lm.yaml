# Predicts hidden tokens with an encoder.
_target_: shardtrain.tasks.masked_lm.MaskedLM
