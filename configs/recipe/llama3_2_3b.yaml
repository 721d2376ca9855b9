# @package _global_
# The paper's Llama-3.2-3B-Instruct, on two H200s.
defaults:
  - paper
  - _self_
recipe: llama3_2_3b
model:
  path: meta-llama/Llama-3.2-3B-Instruct
