# @package _global_
# For your own model or data. It is the default where either is named.
recipe: general
loss:
  sampling_mask: true
rollout:
  prompts_per_step: 32
  max_new_tokens: 1024
  temperature: 1.0
  top_p: 1.0
learner:
  lr: ${pepo.if:${learner.lora_rank},1.0e-5,1.0e-6}
  warmup_updates: 0
  updates_per_step: 1
  max_tokens_per_micro_batch: 4096
eval:
  every: 25
run:
  steps: 200
