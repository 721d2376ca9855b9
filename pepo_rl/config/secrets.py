"""Settings as they may be stored, shown and compared: with no secret, and `${oc.env:NAME}` unresolved."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pepo_rl.config.diff import digest, flatten
from pepo_rl.config.schema import Config, open_key
from pepo_rl.errors import UserError
from pepo_rl.system.redaction import MASK, masked, redacted, secrets_in

_SEALED = "<not stored, "
_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)[^}]*\}")


def comparable(config: Config) -> dict[str, Any]:
    """A function's argument from the environment may be a secret under any name, so it becomes a hash."""
    settings = masked(asdict(config))
    del settings["behaviour"]
    flat = flatten(settings)
    hidden = {key: sealed(flat[key]) for key in config.references if open_key(key) and key in flat}
    references = {key: _shown(written, key) for key, written in config.references.items() if key in flat}
    return with_values(settings, hidden) | {"references": references}


def sealed(value: Any) -> Any:
    return value if value == MASK else f"{_SEALED}{digest(redacted(value))}>"


def stored(config: Config) -> dict[str, Any]:
    """As config.yaml holds them. Its `resolved` says what each reference stood for."""
    settings = comparable(config)
    references, flat = settings.pop("references"), flatten(settings)
    resolved = {key: flat[key] for key in references}
    return with_values(settings, references) | ({"resolved": resolved} if resolved else {})


def from_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `stored`, as far as `comparable`."""
    settings, flat = dict(settings), flatten(settings)
    resolved = settings.pop("resolved", None) or {}
    references = {key: flat[key] for key in resolved if "${" in str(flat.get(key))}
    return with_values(settings, {key: resolved[key] for key in references}) | {"references": references}


def with_values(tree: Mapping[str, Any], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A copy of nested settings, with these values under their dotted keys."""
    return {
        name: values.get(
            f"{prefix}{name}",
            with_values(value, values, f"{prefix}{name}.") if isinstance(value, Mapping) else value,
        )
        for name, value in tree.items()
    }


def check_secrets(config: Config, sections: tuple[str, ...] = ("",)) -> None:
    """Refuses settings that came from a run's folder, and still lack what it does not store."""
    for key, value in flatten(asdict(config)).items():
        is_missing = MASK in secrets_in(value, key) or str(value).startswith(_SEALED)
        if is_missing and key.startswith(sections) and not key.startswith("references."):
            names = _VARIABLE.findall(str(config.references.get(key)))
            remedy = f"set {' and '.join(names)} in the environment" if names else f"give {key}=... again"
            raise UserError(f"{key} holds a secret, which a run does not store; {remedy}")


def _shown(written: Any, name: str) -> Any:
    """A value that holds references, less any secret that was typed beside them or as a default."""
    if isinstance(written, Mapping):
        return {key: _shown(item, f"{name}.{key}") for key, item in written.items()}
    if isinstance(written, list):
        return [_shown(item, name) for item in written]
    if not (isinstance(written, str) and "${oc.env:" in written):
        return masked(written, name)
    if masked(written, name) == written:
        return written
    blank = _VARIABLE.sub(MASK, written)
    is_safe = masked(blank) == blank
    return _VARIABLE.sub(r"${oc.env:\1}", written) if is_safe else masked(written)
