# Which score, and which rollouts to weight.
recipe: qwen3_4b
method: top_entropy,top_proximal,pepo_all,pepo
seed: 0,1,2
