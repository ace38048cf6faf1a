# Predicts the class or the number in data.label_field from one text or a pair.
_target_: shardtrain.tasks.classification.Classification
