"""Loads the environment's class, and tells which of the two forms it has."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pepo_rl.config import Config, RolloutConfig
from pepo_rl.errors import UserError
from pepo_rl.user_code.loading import load_function

_SCORERS = ("reward", "get_reward")


@dataclass(frozen=True)
class Environment:
    kind: Any  # the class
    resets: bool  # TRL's form: it is made from nothing, and reset(**row) begins an episode

    @property
    def steps(self) -> bool:
        """In TRL's form, a method named step is one more tool."""
        return not self.resets and _has(self.kind, "step")

    @property
    def takes_problem(self) -> bool:
        return not self.resets and _takes(self.kind, "problem")

    @property
    def scorer(self) -> str | None:
        """The name of the method that scores an episode."""
        names = _SCORERS if self.resets else _SCORERS[:1]
        return next((name for name in names if _has(self.kind, name)), None)

    @property
    def own_tools(self) -> dict[str, Callable[..., Any]]:
        methods = inspect.getmembers(self.kind, inspect.isfunction) if self.resets else []
        hidden = ("reset", *_SCORERS)
        return {name: own for name, own in methods if not name.startswith("_") and name not in hidden}


def load_environment(config: RolloutConfig) -> Environment | None:
    if not config.environment:
        return None
    kind = load_function(config.environment, "rollout.environment")
    environment = Environment(kind, _is_trls(kind))
    if inspect.isclass(kind) and not (environment.takes_problem or _takes(kind)):
        raise UserError(
            f"rollout.environment: {config.environment} must be a class that is made from the problem, "
            "or from nothing"
        )
    return environment


def replaces_reward(config: Config) -> bool:
    """Whether the environment's score is the only one. TRL adds get_reward's to those of its functions."""
    environment = load_environment(config.rollout)
    scorer = environment and environment.scorer
    return scorer == "reward" or (scorer == "get_reward" and not config.reward.function)


def _is_trls(kind: Any) -> bool:
    if not (_has(kind, "reset") and _takes(kind)) or "problem" in inspect.signature(kind).parameters:
        return False
    takes_row = any(own.kind is own.VAR_KEYWORD for own in inspect.signature(kind.reset).parameters.values())
    return takes_row or not (_has(kind, "step") and _takes(kind, "problem"))


def _has(kind: Any, method: str) -> bool:
    return callable(getattr(kind, method, None))


def _takes(kind: Any, *arguments: str) -> bool:
    try:
        inspect.signature(kind).bind(*arguments)
    except (TypeError, ValueError):  # the second, of a compiled class that declares no signature
        return False
    return True
