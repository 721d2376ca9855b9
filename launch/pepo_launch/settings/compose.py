"""From `key=value` words to checked settings, through Hydra."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from operator import attrgetter
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pepo_launch.settings.config_files import CONFIGS, GROUPS, options
from pepo_launch.settings.overrides import CUSTOM, LABELS, escaped, given, normalise
from pepo_rl.config import Config
from pepo_rl.errors import UserError
from pepo_rl.settings.checks import check_config

METHOD_KEYS = ("advantage.name", "credit.name", "credit.all_rollouts", "credit.score", "rollout.group_size")

ConfigStore.instance().store("schema", Config)


def load_config(words: Sequence[str]) -> Config:
    config = _settings(words)
    check_config(config)
    return config


@cache
def set_by(method: str) -> dict[str, Any]:
    """The settings that choosing this method implies."""
    if method not in options("method"):
        return {}
    config = load_config([f"method={method}"])
    return {key: attrgetter(key)(config) for key in METHOD_KEYS}


def overridden(base: Config, words: Sequence[str]) -> Config:
    """`base`, such as a run's own settings, with only what the words set changed."""
    keys = set(given(words)) - set(LABELS)
    assert "recipe" not in keys, "a recipe is a base of its own"
    keys |= set(METHOD_KEYS) if "method" in keys else set()
    keys |= {"reward"} if given(words).get("reward.function", "").startswith("[") else set()
    keys = {f"{key}.name" if key in GROUPS and key != "method" else key for key in keys}
    old, new = asdict(base), asdict(_settings(words))
    # A function belongs to the custom option, and arguments to their function.
    for group in ("credit", "reward"):
        if f"{group}.name" in keys and new[group]["name"] != "custom":
            keys.add(f"{group}.function")
        if f"{group}.function" in keys and new[group]["function"] != old[group]["function"]:
            keys.update(CUSTOM[group])
    for key in keys:
        *groups, last = key.split(".")
        source, target = new, old
        for group in groups:
            source, target = source[group], target.setdefault(group, {})
        target[last] = source[last]
    config = saved_config(old)
    check_config(config)
    return config


def _settings(words: Sequence[str]) -> Config:
    overrides, keys = hydra_overrides(words), given(words)
    for override in overrides:
        key, _, value = override.partition("=")
        if key in GROUPS and (name := value.strip("'\"")) not in options(key):
            hint = "; add -m to sweep" if "," in name else ""
            raise UserError(f"there is no {key} {name!r}; choose from {', '.join(options(key))}{hint}")
        if key.endswith(".name") and key.partition(".")[0] in GROUPS:
            raise UserError(f"write {key.partition('.')[0]}={value} in place of {override}")
    with hydras_errors():
        config = OmegaConf.to_object(composed(overrides))
    assert isinstance(config, Config)
    config.recipe, config.method = (
        keys.get("recipe.label", config.recipe),
        keys.get("method.label", config.method),
    )
    if isinstance(config.reward.function, list) and "reward" not in keys:
        config.reward.name = "custom"
    if config.loss.objective == "sapo" and "loss.denominator" not in keys:
        config.loss.denominator = "responses"
    return config


def hydra_overrides(words: Sequence[str]) -> list[str]:
    return [normalise(word) for word in words if word.partition("=")[0] not in LABELS]


def saved_config(settings: Mapping[str, Any]) -> Config:
    """A run's config.yaml as settings. Keys that are newer than the run get their defaults."""
    with hydras_errors("the run's config.yaml cannot be used: "):
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), escaped(settings)))
    assert isinstance(config, Config)
    return config


def composed(
    overrides: list[str], *, primary: str = "config", return_hydra_config: bool = False
) -> DictConfig:
    with initialize_config_module(CONFIGS, version_base=None):
        return compose(primary, overrides, return_hydra_config=return_hydra_config)


@contextmanager
def hydras_errors(opening: str = "") -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(opening + _message(error)) from error


def _message(error: BaseException) -> str:
    while not isinstance(error, OmegaConfBaseException) and (cause := error.__cause__ or error.__context__):
        error = cause
    key = getattr(error, "full_key", None)
    return (f"{key}: " if key else "") + str(error).strip().partition("\n")[0]
