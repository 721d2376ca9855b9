# @package _global_
# The paper's Qwen3-4B, on two H200s.
defaults:
  - paper
  - _self_
recipe: qwen3_4b
model:
  path: Qwen/Qwen3-4B # its template turns thinking on
learner:
  max_tokens_per_micro_batch: 8192
