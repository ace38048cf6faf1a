# @package _global_
# Teaches a model to predict as a larger one with the same tokenizer does. Give model.pretrained,
# objective.teacher and data.path, which may hold text, prompts with completions, or conversations.
defaults:
  - chat
  - override /objective: distill
  - _self_
