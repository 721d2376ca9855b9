# @package _global_
# S-80/20
defaults:
  - override /advantage: tracker
  - override /credit: top_fraction
method: spo_top_entropy
