# @package _global_
# The paper's data and benchmarks, for any model.path. Its other settings are the schema's defaults.
recipe: paper
data:
  train: deepmath
  eval: [math500, aime24, aime25, amc]
