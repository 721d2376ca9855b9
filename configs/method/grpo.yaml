# @package _global_
# GRPO
defaults:
  - override /advantage: group
  - override /credit: uniform
method: grpo
