method: sft
model:
  path: runs/lab/random
data:
  train: runs/lab/examples.jsonl
  eval: runs/lab/test.jsonl
reward:
  function: route.py:solved # only to evaluate
rollout:
  engine: transformers
  prompts_per_step: 16
  max_new_tokens: 320
learner:
  zero_stage: 1
  max_tokens_per_micro_batch: 1536 # fits in a CPU's cache
  lr: 3.0e-3
  warmup_updates: 30
  schedule: cosine
  betas: [0.9, 0.95]
eval:
  every: 0
run:
  steps: 1000
  save_rollouts_every: 0
  dir: runs/lab/sft
cluster:
  mode: inline
