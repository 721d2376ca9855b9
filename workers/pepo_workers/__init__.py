"""Where the work runs: rollout engines, the learner, weight sync, Ray pools and placement."""
