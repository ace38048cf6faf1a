# Your own module. Pass its arguments with +model.NAME=VALUE.
_target_: ???
pretrained: null  # a Hugging Face name or folder; it replaces all of the above
