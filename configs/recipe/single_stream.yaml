# @package _global_
# The paper's single-stream runs: Qwen3-4B with one rollout per prompt, on two H200s.
defaults:
  - qwen3_4b
  - _self_
  - override /method: pespo
recipe: single_stream
data:
  train: dapo_math
rollout:
  prompts_per_step: 512
  # These runs used verl, which measures entropy at the sampling temperature.
  entropy_temperature: ${rollout.temperature}
