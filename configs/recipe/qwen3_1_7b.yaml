# @package _global_
# The paper's Qwen3-1.7B, on two H200s.
defaults:
  - paper
  - _self_
recipe: qwen3_1_7b
model:
  path: Qwen/Qwen3-1.7B # its template turns thinking on
