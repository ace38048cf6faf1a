# Your own dataset. Pass its arguments with +data.NAME=VALUE.
_target_: ???
val_fraction: null
val_samples: null
val_split: spread
shuffle: true
workers: null  # processes that load ahead, for each rank
val_dataset: null  # as in +data.val_dataset.split=test
