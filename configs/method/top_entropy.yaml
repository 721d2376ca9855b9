# @package _global_
# 80/20
defaults:
  - override /advantage: group
  - override /credit: top_fraction
method: top_entropy
