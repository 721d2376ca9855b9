# The main comparison, on Qwen3-4B.
recipe: qwen3_4b
method: grpo,entropy_adv,top_entropy,pepo
seed: 0,1,2
