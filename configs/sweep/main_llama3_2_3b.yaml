# The main comparison, on Llama-3.2-3B-Instruct.
recipe: llama3_2_3b
method: grpo,entropy_adv,top_entropy,pepo
seed: 0,1,2
