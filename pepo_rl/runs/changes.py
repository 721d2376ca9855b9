"""How a resumed run's settings and inputs differ from those that it had, and which of that it can survive."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pepo_rl.config.diff import decisive, flatten
from pepo_rl.config.schema import INPUTS, Config
from pepo_rl.config.secrets import comparable, sealed
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.migrations import first_fingerprint
from pepo_rl.runs.records import PastChange
from pepo_rl.system.redaction import masked


@dataclass(frozen=True)
class Change:
    name: str  # a key, or an input that has a fingerprint
    was: Any
    now: Any
    is_input: bool = False

    def __str__(self) -> str:
        if self.is_input:
            return f"the {self.name.replace('data.eval', 'evaluation data')} has changed"
        return f"{self.name} was {self.was!r} and is now {self.now!r}"

    @property
    def moved(self) -> str | None:
        """If only the folder in this key's path has changed, the name of the input that moved."""
        key = ".".join(self.name.split(".")[:2])  # a source may be written as a dict
        same = not self.is_input and _without_folders(self.was) == _without_folders(self.now)
        return INPUTS[key].name if same and key in INPUTS else None

    def after(self, step: int) -> PastChange:
        return PastChange(step, self.name, self.was, self.now)


def _without_folders(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_folders(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return value.rpartition("/")[2] if isinstance(value, str) else value


def changed_keys(folder: RunFolder, config: Config) -> list[Change]:
    """Neutral keys too. A value is the same whether it was typed or came from the environment."""
    was, now = flatten(folder.settings()), flatten(comparable(config))
    plain = flatten(masked(asdict(config)))
    return [
        Change(key, was.get(key), now.get(key))
        for key in sorted(was.keys() | now.keys())
        if was.get(key) not in (plain.get(key), sealed(plain.get(key)))
    ]


def find_changes(folder: RunFolder, config: Config, fingerprints: Mapping[str, str]) -> list[Change]:
    """Those that alter the result. Fingerprints that the run's version lacked are skipped."""
    recorded = folder.info().inputs
    inputs = [
        name
        for name, value in fingerprints.items()
        if recorded.get(name, value) not in (value, first_fingerprint(value))
    ]
    if "model" not in inputs and "architecture" in inputs:  # the same files, read by another transformers
        inputs.remove("architecture")
    matter = decisive(folder.settings()) | decisive(asdict(config))
    keys = [key for key in changed_keys(folder, config) if key.name in matter]
    keys = [key for key in keys if key.moved not in fingerprints.keys() & recorded.keys()]
    return keys + [Change(name, recorded[name], fingerprints[name], is_input=True) for name in inputs]


def obstacle(changes: Sequence[Change], config: Config) -> str | None:
    """Why the run's checkpoints cannot be resumed under these changes."""
    for change in changes:
        if change.name == "architecture":
            return f"{change}, and the checkpoint's weights fit only the same sizes and vocabulary"
        if change.name in ("learner.lora_rank", "learner.lora_alpha"):
            return f"{change}, and the checkpoint holds another policy under that"
        if change.name == "model" and config.learner.lora_rank:
            return f"{change}, and the checkpoint's adapters belong to the old one"
        if change.name == "advantage.name" and "tracker" in (change.was, change.now):
            return f"{change}, and a run has the tracker throughout or not at all"
        if change.name == "advantage.name" and "supervised" in (change.was, change.now):
            return f"{change}, and a run is supervised throughout or not at all"
        if change.name == "data" and config.advantage.name == "tracker":
            return f"{change}, and the tracker's counts belong to the old problems"
        if change.name == "data" and config.data.selects:
            return f"{change}, and the history that data.selection goes by belongs to the old problems"
        holds_out_more = (change.name, change.now) == ("data.eval", "auto") or (
            change.name == "data.holdout" and config.data.eval == "auto" and change.now > change.was
        )
        if holds_out_more and config.behaviour.screens_rows:
            return f"{change}, which would hold out problems that have been trained on"
    return None
