# The window W.
recipe: qwen3_4b
credit.window: 51,101,151
seed: 0,1,2
