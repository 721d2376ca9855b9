# @package _global_
# Qwen3-4B on maths and code, 4 to 3, scored on LiveCodeBench. On two H200s.
defaults:
  - qwen3_4b
  - _self_
recipe: livecodebench
data:
  train:
    - {path: deepmath, weight: 4}
    - {path: kodcode, weight: 3}
  eval: [livecodebench]
eval:
  every: 0 # each evaluation runs the tests of 1,055 problems
