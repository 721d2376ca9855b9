"""How the learning rate falls over a run. Warm-up is the learner's, as it counts only applied updates."""

import math

from pepo_rl.config.schema import Config


def decay(step: int, update: int, config: Config) -> float:
    """The learning rate's factor. It is 1 during warm-up, then falls to 0 at the end of the run."""
    learner = config.learner
    done = (step - 1) * learner.updates_per_step + update - 1 - learner.warmup_updates
    if learner.schedule == "constant" or done <= 0:
        return 1.0
    progress = done / (config.run.steps * learner.updates_per_step - learner.warmup_updates)
    return 1 - progress if learner.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
