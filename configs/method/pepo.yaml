# @package _global_
# PEPO
defaults:
  - override /advantage: group
  - override /credit: proximal
method: pepo
