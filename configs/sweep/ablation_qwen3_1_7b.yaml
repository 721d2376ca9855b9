# 80/20 by proximal entropy. The rows to compare it with are in main_qwen3_1_7b.
recipe: qwen3_1_7b
method: top_proximal
seed: 0,1,2
