model: {path: model, dtype: fp32}
data:
  train: sums.jsonl
  eval: held.jsonl
  system_prompt: None
reward:
  function: reward.py:graded
  args: {api_key: not-a-real-key-1}
  workers: 1
rollout:
  tools: [tools.py:add]
  max_turns: 3
  max_new_tokens: 40
  prompts_per_step: 4
  group_size: 4
  engine: transformers
  cpu_cache_gib: 0.01
learner: {lora_rank: 2, lr: 3e-3, eps: 1e-4}
credit: {window: 5}
cluster: {mode: inline}
run: {steps: 2}
