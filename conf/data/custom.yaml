# Your own dataset. Pass its arguments with +data.NAME=VALUE.
_target_: ???
val_fraction: 0.1
shuffle: true
workers: null  # processes that load ahead, for each rank
val_dataset: null  # as in +data.val_dataset.split=test
