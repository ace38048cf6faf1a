# Predicts hidden tokens with an encoder. See docs/encoders.md.
_target_: shardtrain.objectives.masked_lm.MaskedLM
