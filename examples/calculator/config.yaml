recipe: quickstart
model:
  path: ibm-granite/granite-4.0-350m
data:
  train: problems.jsonl # found beside this file
  holdout: 64
rollout:
  tools: [tools.py:calculate]
  max_turns: 3
  max_new_tokens: 128 # of the whole episode
  prompts_per_step: 6
  temperature: 1.0
  cpu_cache_gib: 1
learner:
  lora_rank: 16 # so that it fits in a small machine
  lr: 1.0e-4
  max_tokens_per_micro_batch: 1024
eval:
  every: 0
run:
  name: Calculator
  dir: runs/calculator
  steps: 12
