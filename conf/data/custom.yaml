# Your own map-style dataset of dicts. Pass its arguments with +data.NAME=VALUE.
_target_: ???
val_fraction: 0.1
shuffle: true
