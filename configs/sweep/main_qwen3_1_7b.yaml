# The main comparison, on Qwen3-1.7B.
recipe: qwen3_1_7b
method: grpo,entropy_adv,top_entropy,pepo
seed: 0,1,2
