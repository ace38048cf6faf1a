# Your own module. Pass its arguments with +model.NAME=VALUE.
_target_: ???
