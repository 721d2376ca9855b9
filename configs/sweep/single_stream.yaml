# The single-stream comparison.
recipe: single_stream
method: spo,spo_entropy_adv,spo_top_entropy,pespo
seed: 0,1,2
