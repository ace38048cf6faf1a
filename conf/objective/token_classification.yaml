# Predicts a tag for each word.
_target_: shardtrain.tasks.token_classification.TokenClassification
