# The temperature τ.
recipe: llama3_2_3b
credit.tau: 0.5,1.0,2.0
seed: 0,1,2
