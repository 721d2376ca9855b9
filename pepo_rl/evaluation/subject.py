"""What an evaluation scores, and what it must record so that its scores are pooled only with their like."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pepo_rl.config.diff import chosen, digest
from pepo_rl.config.schema import Config
from pepo_rl.runs.changes import find_changes
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.records import Evaluated, RunInfo

_THE_EVALUATIONS_OWN = ("seed", "model.path", "data.eval", "eval.", "run.steps")
# Where one of these differs, so may the holdout's fingerprint, although the file is the same.
_SHAPE_THE_HOLDOUT = ("data.", "reward.name", "model.thinking")


@dataclass(frozen=True)
class Subject:
    """`model`, as it is or after `steps` of a `run`."""

    model: str
    steps: int = 0
    run: RunFolder | None = None

    def info(self, config: Config, fingerprints: Mapping[str, str]) -> RunInfo:
        """For run.json, from the evaluation's settings and the fingerprints of its inputs.

        Its config.yaml stands for the training's too, so whatever it sets anew is one more change.
        """
        if self.run is None:
            return RunInfo(evaluation_of=Evaluated(self.model, self.steps), fingerprints=dict(fingerprints))
        trained, own = (
            self.run.info(),
            {name: value for name, value in fingerprints.items() if name != "model"},
        )
        overridden = [
            change.after(self.steps)
            for change in find_changes(self.run, config, own)
            if not (change.moved or change.name.startswith(_THE_EVALUATIONS_OWN))
        ]
        subject = Evaluated(self.model, self.steps, [*trained.changes, *overridden])
        return RunInfo(evaluation_of=subject, fingerprints=trained.fingerprints | own)

    def holdout_has_moved(self, config: Config, counts: Mapping[str, Any]) -> bool:
        """Whether the data has changed, so that the holdout may now contain problems that were trained on."""
        if self.run is None or config.data.eval != "auto":
            return False
        if any(change.name == "data.eval" for change in self.run.info().changes):
            return True
        changes = find_changes(self.run, config, RunInfo(data=dict(counts)).inputs)
        reworded = any(not c.is_input and c.name.startswith(_SHAPE_THE_HOLDOUT) for c in changes)
        return not reworded and any(change.is_input for change in changes)

    def digest(self, config: Config, *more: str) -> str:
        """Of the settings that decide its scores. A key that a later release adds does not alter it."""
        return digest([chosen(asdict(config)), self.steps, *more])
