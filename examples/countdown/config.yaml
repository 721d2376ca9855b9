recipe: quickstart
method: pepo
data:
  train: problems.jsonl # found beside this file
  eval: auto
  holdout: 32
  prompt_template: >-
    Use each of the numbers {nums} once, with + - * and /, to make {target}.
    Give the expression between <answer> and </answer>.
  prefill: <answer>
reward:
  function: [rewards.py:tagged, rewards.py:solved]
  weights: [0.1, 1.0] # the heavier one tells a success
rollout:
  max_new_tokens: 24
  stop: [</answer>]
run:
  name: Countdown
  dir: runs/countdown
