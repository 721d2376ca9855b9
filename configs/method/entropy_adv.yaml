# @package _global_
# Entropy Adv.
defaults:
  - override /advantage: group
  - override /credit: entropy_bonus
method: entropy_adv
