"""A run's steps on the terminal: a bar, or a line each in a log file."""

import logging
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from pepo_rl.config import Config

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, config: Config, done: int) -> None:
        self._steps = config.run.steps
        layout = "step {n}/{total} {bar} {remaining} left{postfix}"
        self._bar = tqdm(total=self._steps, initial=done, bar_format=layout, disable=None, dynamic_ncols=True)

    def show(self, metrics: Mapping[str, Any]) -> None:
        status = "reward {reward:.3f}, entropy {entropy:.3f}, {tokens_per_second:,.0f} tokens/s"
        self._bar.set_postfix_str(status := status.format(**metrics), refresh=False)
        self._bar.update()
        if self._bar.disable:
            left = tqdm.format_interval((self._steps - metrics["step"]) * metrics["step_seconds"])
            log.info("step %d/%d: %s, %s left", metrics["step"], self._steps, status, left)

    def close(self) -> None:
        self._bar.close()
