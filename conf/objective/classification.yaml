# Predicts the class or the number in data.label_field from one text or a pair. See docs/encoders.md.
_target_: shardtrain.objectives.classification.Classification
