model:
  path: runs/lab/sft/model
data:
  train: runs/lab/train.jsonl
  eval: runs/lab/test.jsonl
  eval_limit: 256
reward:
  function: route.py:solved
  workers: 1
rollout:
  engine: transformers
  prompts_per_step: 8
  max_new_tokens: 320
learner:
  zero_stage: 1
  max_tokens_per_micro_batch: 1536 # fits in a CPU's cache
  lr: 1.0e-4
  warmup_updates: 5
eval:
  every: 0
run:
  steps: 24
checkpoint:
  final: false
cluster:
  mode: inline
