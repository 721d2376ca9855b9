# @package _global_
advantage:
  name: tracker
rollout:
  group_size: 1
