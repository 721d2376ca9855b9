# Training on maths and code, scored on LiveCodeBench.
recipe: livecodebench
method: grpo,top_entropy,pepo
seed: 0,1,2
