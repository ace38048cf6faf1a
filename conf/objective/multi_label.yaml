# Predicts which of several labels a text has.
_target_: shardtrain.tasks.multi_label.MultiLabel
columns: null
