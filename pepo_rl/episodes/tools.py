"""Loads the tools and the environment, and describes the tools as chat templates take them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from pepo_rl.config import RolloutConfig
from pepo_rl.errors import UserError
from pepo_rl.records import Message
from pepo_rl.rewards.settings import function_name
from pepo_rl.user_code.loading import load_function, source_digest


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str = ""  # why it cannot be made

    def entry(self) -> Message:
        """As an assistant's message lists it."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def python(code: str) -> None:
    """Runs Python code in a new process, and returns what it prints.

    Args:
        code: The program.
    """


def load_tools(config: RolloutConfig) -> dict[str, Callable[..., Any]]:
    """By the name that the model calls. The built-in `python` is only described here."""
    tools: dict[str, Callable[..., Any]] = {}
    for spec in config.tools:
        if (name := function_name(spec)) in tools:
            raise UserError(f"rollout.tools has two tools named {name}; rename one")
        tools[name] = python if spec == "python" else load_function(spec, "rollout.tools")
    return tools


def load_environment(config: RolloutConfig) -> Any:
    """Its class, or None."""
    if not config.environment:
        return None
    environment = load_function(config.environment, "rollout.environment")
    try:
        if not callable(getattr(environment, "step", None)):
            raise TypeError("it has no method step(text)")
        inspect.signature(environment).bind("problem")
    except TypeError as error:
        raise UserError(
            f"rollout.environment: {config.environment} must be a class that is made from the problem, "
            f"and has step(text): {error}"
        ) from None
    return environment


def environment_scores(config: RolloutConfig) -> bool:
    return callable(getattr(load_environment(config), "reward", None))


def episode_digests(config: RolloutConfig) -> dict[str, str]:
    """The fingerprints of those that are set, which are checked first."""
    load_tools(config), load_environment(config)
    specs = {"tool set": config.tools, "environment": [config.environment] if config.environment else []}
    return {name: "+".join(map(source_digest, own)) for name, own in specs.items() if own}


def tool_schemas(config: RolloutConfig) -> list[dict[str, Any]]:
    return [_schema(name, function) for name, function in load_tools(config).items()]


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import chat_template_utils

    @wraps(function)
    def described() -> None: ...

    described.__name__, described.__doc__ = name, inspect.getdoc(function) or name
    try:
        if "Args:" not in described.__doc__:  # transformers refuses an argument that has no description
            lines = "".join(
                f"\n    {argument}: {argument}" for argument in inspect.signature(function).parameters
            )
            summary, returns, rest = described.__doc__.partition("Returns:")
            described.__doc__ = f"{summary}\n\nArgs:{lines}\n\n{returns}{rest}"
        return chat_template_utils.get_json_schema(described)
    except Exception as error:  # it raises kinds of its own, and evaluates the user's annotations
        raise UserError(f"rollout.tools: {name} cannot be described to the model: {error}") from None
