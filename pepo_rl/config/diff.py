"""Tells the settings that decide a run's result from those that only decide how it is reached."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from pepo_rl.config.keys import Role
from pepo_rl.config.schema import KEYS, has_role
from pepo_rl.system.redaction import MASK, masked


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


DEFAULTS = flatten({name: key.value for name, key in KEYS.items()})


def decisive(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. `run.steps` counts only under a falling rate, and the mask only if the sampler cuts."""
    flat = flatten(settings)
    decays = flat.get("learner.schedule") not in (None, "constant")
    if flat.get("rollout.top_p") == 1 and not flat.get("rollout.top_k"):
        flat.pop("loss.sampling_mask", None)
    return {
        key: value
        for key, value in flat.items()
        if not has_role(key, Role.NEUTRAL) or (decays and key == "run.steps")
    }


def chosen(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The decisive settings, less secrets and the schema's defaults. So a new key alters no hash."""
    values = decisive(masked(settings)).items()
    return {key: value for key, value in values if (key, value) not in DEFAULTS.items() and value != MASK}


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
