# @package _global_
# The weighting ablation
defaults:
  - override /advantage: group
  - override /credit: proximal
method: pepo_all
credit:
  all_rollouts: true
