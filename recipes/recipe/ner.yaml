# @package _global_
# Fine-tunes a Hugging Face model to tag words. Give model.pretrained and data.path: CoNLL, or records with lists
# of `tokens` and `ner_tags`.
defaults:
  - classify
  - override /objective: token_classification
