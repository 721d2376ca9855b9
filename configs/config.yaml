# The schema, with every key and its default, is pepo_rl/config/schema.py. Later entries win.
# A method or a recipe chooses a group with `override /group:`, never as a value, so that the command line wins.
defaults:
  - schema
  - _self_
  - reward: math
  - advantage: group
  - credit: proximal
  - method: pepo
  - recipe: quickstart # or general, where a model or data is named: see compose.py
