"""All that is known of the folders that earlier releases wrote. They are lifted as they are read.

A run keeps the edition that it was begun with, and code that behaves differently now asks `config.edition`.

Edition 1, to commit 57d2edc:
- config.yaml names no edition, and it and run.json hold secrets in clear.
- The recipe is quickstart unless another is named, and YAML or Hydra may have rewritten the text of a key.
- A default folder's name is a hash of the secrets too.
- run.json does not say whether a checkpoint was ever saved, and checkpoints hold no copy of it.
- A success scores above 0, and fewer rows are left out of training.

A new key needs no edition, as long as its default in the schema is what runs did before it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pepo_rl.config import Config
from pepo_rl.settings.diff import DEFAULTS, decisive, digest
from pepo_rl.system.redaction import masked, redacted, without_credentials

FIRST_EDITION = 1


def lift_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """With every key. One that the folder lacks has the schema's default, whatever its recipe sets now."""
    lifted = {"edition": FIRST_EDITION, **saved}
    for name, defaults in asdict(Config()).items():
        if isinstance(defaults, dict) and isinstance(saved.get(name), dict):
            lifted[name] = defaults | saved[name]
    return lifted


def lift_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    """run.json, with no secret in its error, its data's addresses or its changes."""
    lifted = without_credentials(dict(facts)) | {
        name: redacted(facts[name]) for name in facts.keys() & {"error"}
    }
    for owner in (lifted, lifted.get("evaluation_of")):
        changes = owner.get("changes") if isinstance(owner, dict) else None
        for change in changes if isinstance(changes, list) else ():
            if isinstance(change, dict):
                change |= {end: masked(change.get(end), str(change.get("name"))) for end in ("was", "now")}
    return lifted


def first_default_folder(config: Config) -> Path:
    chosen = {
        key: value for key, value in decisive(asdict(config)).items() if (key, value) not in DEFAULTS.items()
    }
    return Path("runs", f"{config.recipe}-{config.method}-{digest(chosen)}")


def first_fingerprint(fingerprint: str) -> str:
    """That of a function in a package did not cover the package's __init__.py."""
    return re.sub(r"~[0-9a-f]{8}", "", fingerprint)


def had_checkpoint(facts: Mapping[str, Any], settings: Mapping[str, Any], metrics: Sequence[Any]) -> bool:
    """For a run.json that does not say. A checkpoint that was due is on disk before the next step's line."""
    checkpoint, before_last = settings["checkpoint"], metrics[:-1]
    seconds = sum(line.get("step_seconds", 0) for line in before_last)
    return (
        any(start["after_step"] for start in facts.get("starts", []))
        or (facts["status"] == "unfinished" and bool(metrics))  # it was asked to stop, and so it saved
        or (facts["status"] == "finished" and checkpoint["final"])
        or 0 < checkpoint["every"] <= len(before_last)
        or 0 < 60 * checkpoint["minutes"] <= seconds
    )
