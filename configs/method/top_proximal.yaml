# @package _global_
# 80/20 + Proximal Entropy
defaults:
  - override /advantage: group
  - override /credit: top_fraction
method: top_proximal
credit:
  score: proximal
