# @package _global_
# S-Entropy Adv.
defaults:
  - override /advantage: tracker
  - override /credit: entropy_bonus
method: spo_entropy_adv
