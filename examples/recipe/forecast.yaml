# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
model:
  _target_: forecast.Forecaster
  past: ${data.past}
  future: ${data.future}
  width: 32
  depth: 4
data:
  _target_: forecast.Waves
  size: 4096
  past: 32
  future: 8
  val_split: tail  # a forecast is judged on what comes after its training data
trainer:
  steps: 200
  batch_size: 32
optimizer:
  lr: 3.0e-3
