"""From `key=value` words to checked settings, through Hydra."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from importlib import resources
from operator import attrgetter
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pepo_rl.config import Config
from pepo_rl.config_checks import check_config
from pepo_rl.errors import UserError
from pepo_rl.settings_diff import decisive, digest, flatten

CONFIGS = "pepo_launch.configs"
GROUPS = ("recipe", "method", "advantage", "credit", "reward")
METHOD_KEYS = ("advantage.name", "credit.name", "credit.all_rollouts", "credit.score", "rollout.group_size")
KEYS = tuple(flatten(asdict(Config())))
_PROSE_KEYS = ("data.instruction", "data.system_prompt")  # a comma in these is a comma, not a sweep

ConfigStore.instance().store("schema", Config)


def options(group: str) -> list[str]:
    files = (resources.files(CONFIGS) / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def normalise(word: str, *, sweep: bool = False) -> str:
    """A command line's word as a Hydra override. Values that Hydra would reject or split are quoted."""
    key, equals, value = word.partition("=")
    key = key.lstrip("+")
    if not equals:
        raise UserError(f"{word!r} is not a setting; write key=value")
    if key.startswith("credit.args."):
        key = f"++{key}"  # the user's own keys, which the schema cannot list
    elif key not in (*KEYS, *GROUPS, "credit.args"):
        if key == "sweep":
            raise UserError(f"{word} names a sweep, which `pepo train -m` runs")
        if is_hydras(key):
            raise UserError(f"{word} says where a sweep's cells run, so it needs `pepo train -m`")
        close = difflib.get_close_matches(key, [*KEYS, *GROUPS], 1)
        raise UserError(f"there is no key {key}" + (f"; did you mean {close[0]}?" if close else ""))
    elif key == "credit.args":
        key = "++credit.args"
    already_quoted = value[:1] in ("'", '"')
    if key in _PROSE_KEYS and value != "null" and not (already_quoted and _parses(key, value, sweep)):
        return f"{key}={_quoted(value)}"
    if _parses(key, value, sweep):
        return f"{key}={value}"
    return f"{key}={','.join(map(_quoted, value.split(',') if sweep else [value]))}"


def given(words: Sequence[str]) -> dict[str, str]:
    """The keys that the words set, each with its last value as it was typed."""
    return {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in words)}


def load_config(words: Sequence[str]) -> Config:
    config = _composed(words)
    check_config(config)
    return config


def run_dir(config: Config) -> str:
    """Where `pepo train` keeps the run."""
    return config.run.dir or f"runs/{config.recipe}-{config.method}-{digest(decisive(asdict(config)))}"


def is_hydras(word: str) -> bool:
    return word.lstrip("+").startswith(("hydra.", "hydra/"))


def launcher_settings(words: Sequence[str], folder: Path) -> DictConfig | None:
    """Hydra's own settings for a sweep on Slurm, or None for one that runs here."""
    settings = given(words)
    launcher = settings.pop("hydra/launcher", "basic")
    if launcher not in ("basic", "submitit_slurm"):
        raise UserError(
            f"hydra/launcher={launcher} is not supported; choose submitit_slurm, or leave it out to run here"
        )
    overrides = [f"hydra/launcher={launcher}", "hydra.job.name=pepo"]
    overrides.append(f"hydra.sweep.dir={_quoted(str(folder.expanduser().absolute()))}")
    for key, value in settings.items():
        if not key.startswith("hydra.launcher."):
            raise UserError(
                f"{key} is not used; of Hydra's keys only hydra.launcher.* are, and run.dir is the folder"
            )
        if launcher == "basic":
            raise UserError(f"{key} needs hydra/launcher=submitit_slurm")
        key = f"++{key}" if key.startswith("hydra.launcher.additional_parameters") else key  # any of sbatch's
        overrides.append(f"{key}={value if _parses(key, value, sweep=False) else _quoted(value)}")
    if launcher == "basic":
        return None
    try:
        with initialize_config_module(CONFIGS, version_base=None):
            composed = compose("config", overrides, return_hydra_config=True)
        OmegaConf.resolve(composed.hydra.launcher)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_message(error)) from error
    return composed


@cache
def set_by(method: str) -> dict[str, Any]:
    """The settings that choosing this method implies."""
    if method not in options("method"):
        return {}
    config = load_config([f"method={method}"])
    return {key: attrgetter(key)(config) for key in METHOD_KEYS}


def overridden(base: Config, words: Sequence[str]) -> Config:
    """`base`, such as a run's own settings, with only what the words set changed."""
    keys = set(given(words))
    assert "recipe" not in keys, "a recipe is a base of its own"
    keys |= set(METHOD_KEYS) if "method" in keys else set()
    keys = {f"{key}.name" if key in GROUPS and key != "method" else key for key in keys}
    old, new = asdict(base), asdict(_composed(words))
    for group in (
        "credit",
        "reward",
    ):  # a function belongs to the custom option, and arguments to their function
        if f"{group}.name" in keys and new[group]["name"] != "custom":
            keys.add(f"{group}.function")
    if "credit.function" in keys and new["credit"]["function"] != old["credit"]["function"]:
        keys.add("credit.args")
    for key in keys:
        *groups, last = key.split(".")
        source, target = new, old
        for group in groups:
            source, target = source[group], target.setdefault(group, {})
        target[last] = source[last]
    config = saved_config(old)
    check_config(config)
    return config


def _composed(words: Sequence[str]) -> Config:
    overrides = [normalise(word) for word in words]
    for override in overrides:
        key, _, value = override.partition("=")
        if key in GROUPS and (name := value.strip("'\"")) not in options(key):
            hint = "; add -m to sweep" if "," in name else ""
            raise UserError(f"there is no {key} {name!r}; choose from {', '.join(options(key))}{hint}")
        if key.endswith(".name") and key.partition(".")[0] in GROUPS:
            raise UserError(f"write {key.partition('.')[0]}={value} in place of {override}")
    try:
        with initialize_config_module(CONFIGS, version_base=None):
            config = OmegaConf.to_object(compose("config", overrides))
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_message(error)) from error
    assert isinstance(config, Config)
    return config


def saved_config(settings: Mapping[str, Any]) -> Config:
    """A run's config.yaml as settings. Keys that are newer than the run get their defaults."""
    try:
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), _escaped(settings)))
    except OmegaConfBaseException as error:
        raise UserError(f"the run's config.yaml cannot be used: {_message(error)}") from error
    assert isinstance(config, Config)
    return config


def _escaped(value: Any) -> Any:
    """Keeps OmegaConf from reading `${…}` in text as a reference to another key."""
    if isinstance(value, Mapping):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _quoted(value: str) -> str:
    return QuotedString(_escaped(value), Quote.single).with_quotes()


def _parses(key: str, value: str, sweep: bool) -> bool:
    try:
        override = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        return False
    return sweep or not override.is_sweep_override()


def _message(error: BaseException) -> str:
    while not isinstance(error, OmegaConfBaseException) and (cause := error.__cause__ or error.__context__):
        error = cause
    key = getattr(error, "full_key", None)
    return (f"{key}: " if key else "") + str(error).strip().partition("\n")[0]
