"""Tells the settings that decide a run's result from those that only decide how it is reached."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pepo_rl.config import NOT_KEYS, Config
from pepo_rl.system.redaction import MASK, masked

_NEUTRAL_GROUPS = ("checkpoint", "cluster", "log", *NOT_KEYS)
_NEUTRAL_KEYS = frozenset(
    """recipe advantage.cache_dir reward.workers reward.max_error_share eval.every
    rollout.engine rollout.workers rollout.tensor_parallel rollout.max_sequences rollout.gpu_memory
    rollout.cpu_cache_gib rollout.draft_tokens learner.workers learner.zero_stage
    learner.max_tokens_per_micro_batch learner.activation_checkpointing learner.offload_optimizer
    learner.checkpointed_layers reward.concurrency run.name
    run.dir run.steps run.stream run.deterministic run.allow_changes run.max_logprob_mismatch
    run.save_rollouts_every run.trace run.check_memory""".split()  # noqa: SIM905
)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


DEFAULTS = {key: value for key, value in flatten(asdict(Config())).items() if key not in NOT_KEYS}
# Under these the user names keys that the schema cannot list.
OPEN_KEYS = ("reward.args", "credit.args", "loss.args", "rollout.vllm_args")


def open_key(key: str) -> str | None:
    """The one of `OPEN_KEYS` that this key is, or lies under."""
    return next((name for name in OPEN_KEYS if f"{key}.".startswith(f"{name}.")), None)


def decisive(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. `run.steps` is among them only where the rate's schedule depends on it."""
    flat = flatten(settings)
    neutral = _NEUTRAL_KEYS - (set() if flat.get("learner.schedule") in (None, "constant") else {"run.steps"})
    return {
        key: value
        for key, value in flat.items()
        if key not in neutral and key.partition(".")[0] not in _NEUTRAL_GROUPS
    }


def chosen(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The decisive settings, less secrets and the schema's defaults. So a new key alters no hash."""
    values = decisive(masked(settings)).items()
    return {key: value for key, value in values if (key, value) not in DEFAULTS.items() and value != MASK}


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
