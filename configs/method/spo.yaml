# @package _global_
# SPO
defaults:
  - override /advantage: tracker
  - override /credit: uniform
method: spo
