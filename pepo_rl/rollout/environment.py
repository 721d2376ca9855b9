"""Loads the environment's class, and tells which of the two forms it has."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pepo_rl.config.schema import Config, RolloutConfig
from pepo_rl.errors import UserError
from pepo_rl.user_code.function import UserFunction

_SCORERS = ("reward", "get_reward")


@dataclass(frozen=True)
class Environment:
    make: UserFunction  # the class
    resets: bool  # TRL's form: it is made from nothing, and reset(**row) begins an episode

    @property
    def kind(self) -> Any:
        return self.make.function

    @property
    def steps(self) -> bool:
        """In TRL's form, a method named step is one more tool."""
        return not self.resets and _has(self.kind, "step")

    @property
    def takes_problem(self) -> bool:
        return not self.resets and _takes(self.make, "problem")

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
    make = UserFunction.load(config.environment, "rollout.environment")
    environment = Environment(make, _is_trls(make))
    if inspect.isclass(environment.kind) and not (environment.takes_problem or _takes(make)):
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


def _is_trls(make: UserFunction) -> bool:
    kind: Any = make.function
    if not (_has(kind, "reset") and _takes(make)) or "problem" in make.parameters:
        return False
    return UserFunction(kind.reset).takes_any_name or not (_has(kind, "step") and _takes(make, "problem"))


def _has(kind: Any, method: str) -> bool:
    return callable(getattr(kind, method, None))


def _takes(make: UserFunction, *arguments: str) -> bool:
    return bool(make.signature) and not make.refusal(*arguments)
