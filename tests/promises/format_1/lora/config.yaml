recipe: quickstart
method: pespo
seed: 0
model:
  path: model
  dtype: fp32
  thinking: null
data:
  train: sums.jsonl
  eval: auto
  holdout: 128
  prompt_column: null
  answer_column: null
  system_prompt: null
  instruction: ''
  max_prompt_tokens: 2048
  eval_limit: null
reward:
  name: custom
  function: reward.py:parity
  last_number: true
  score_truncated: false
  timeout: null
  workers: 1
  max_error_share: 0.1
  sandbox: true
  test_seconds: 6.0
  memory_mib: 2048
  output_mib: 64
advantage:
  name: tracker
  first_pass: 0
  forgetting: null
  cache_dir: null
credit:
  name: proximal
  window: 5
  tau: 1.0
  all_rollouts: false
  success_threshold: null
  bonus_scale: 0.4
  fraction: 0.2
  score: entropy
  rescale: false
  function: null
  args: {}
loss:
  objective: ppo
  clip_low: null
  clip_high: null
  dual_clip: null
  denominator: tokens
  anchor: engine
  importance_cap: null
  kl: 0.0
  entropy_bonus: 0.0
  drop_truncated: false
  length_buffer: 0
rollout:
  engine: transformers
  workers: 1
  tensor_parallel: 1
  prompts_per_step: 8
  group_size: 1
  max_new_tokens: 8
  temperature: 0.7
  top_p: 1.0
  top_k: 0
  entropy_temperature: 1.0
  refill_rounds: 0
  max_sequences: 128
  gpu_memory: 0.6
  cpu_cache_gib: 0.01
learner:
  workers: 1
  zero_stage: 1
  lr: 0.003
  warmup_updates: 0
  updates_per_step: 1
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  lora_rank: 2
  lora_alpha: null
  max_tokens_per_micro_batch: 2048
  activation_checkpointing: false
  offload_optimizer: false
eval:
  every: 10
  samples: 4
  temperature: 1.0
  top_p: null
run:
  dir: lora
  steps: 2
  stream: true
  max_staleness: 0
  deterministic: false
  allow_changes: false
  max_logprob_mismatch: null
  save_rollouts_every: 3
  trace: false
checkpoint:
  every: 0
  minutes: 3.0
  keep: 2
  final: true
  drop_optimizer: false
cluster:
  mode: inline
  address: null
  max_restarts: 3
  timeout_minutes: 60.0
  share_devices: null
log:
  tensorboard: false
  wandb: null
