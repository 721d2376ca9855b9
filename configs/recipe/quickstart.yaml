# @package _global_
# A 135M model learns one-step word problems on two cores. It is the default where no model or data is named.
recipe: quickstart
data:
  holdout: 128
  instruction: ""  # reasoning and a box would not fit in 48 tokens
reward:
  last_number: true
loss:
  sampling_mask: true
rollout:
  prompts_per_step: 8
  max_new_tokens: 48
  temperature: 0.7
  top_p: 1.0
  max_sequences: 128
learner:
  zero_stage: 1
  lr: 1.0e-5
  warmup_updates: 0
  updates_per_step: 1
  max_tokens_per_micro_batch: 2048
eval:
  every: 10
  temperature: 0
run:
  steps: 20
checkpoint:
  minutes: 3
