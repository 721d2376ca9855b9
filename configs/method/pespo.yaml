# @package _global_
# PESPO
defaults:
  - override /advantage: tracker
  - override /credit: proximal
method: pespo
