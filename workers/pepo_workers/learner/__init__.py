"""The learner: a plain class round DeepSpeed."""
