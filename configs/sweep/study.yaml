# The small study of docs/study.md, sized for one CPU core.
recipe: quickstart
method: grpo,pepo,top_entropy
seed: 0,1,2
rollout.engine: transformers
cluster.mode: inline
rollout.prompts_per_step: 4
run.steps: 12
eval.every: 6
learner.max_tokens_per_micro_batch: 1024
checkpoint.minutes: 30
checkpoint.final: false
