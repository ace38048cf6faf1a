# @package _global_
# Trains a reward model on `chosen` and `rejected` answers. Give model.pretrained and data.path.
defaults:
  - chat
  - override /objective: reward
  - _self_
