"""TensorBoard and Weights & Biases."""

from collections.abc import Mapping
from typing import Any

from pepo_rl.config import Config
from pepo_rl.runs.folder import RunFolder


def check_loggers(config: Config) -> None:
    """Raises UserError for a logger that is asked for but not installed."""


class Loggers:
    def __init__(self, config: Config, folder: RunFolder, done: int) -> None:
        pass

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass
