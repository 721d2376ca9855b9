# @package _global_
# Supervised fine-tuning on the data's own responses
defaults:
  - override /advantage: supervised
  - override /credit: uniform
method: sft
