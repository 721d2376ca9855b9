name: dr_grpo
