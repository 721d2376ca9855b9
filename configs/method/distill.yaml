# @package _global_
# On-policy distillation from teacher.path
defaults:
  - override /advantage: none
  - override /credit: uniform
method: distill
