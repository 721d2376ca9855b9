"""What an evaluation scores, and what it must record so that its scores are pooled only with their like."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pepo_rl.config import Config
from pepo_rl.runs.changes import find_changes, fingerprints_in
from pepo_rl.runs.folder import RunFolder
from pepo_rl.settings.diff import chosen, digest

_THE_EVALUATIONS_OWN = ("seed", "model.path", "data.eval", "eval.", "run.steps")
# Where one of these differs, so may the holdout's fingerprint, although the file is the same.
_SHAPE_THE_HOLDOUT = ("data.", "reward.name", "model.thinking")


@dataclass(frozen=True)
class Subject:
    """`model`, as it is or after `steps` of a `run`."""

    model: str
    steps: int = 0
    run: RunFolder | None = None

    def facts(self, config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
        """For run.json, from the evaluation's settings and the fingerprints of its `model` and `reward`.

        Its config.yaml stands for the training's too, so whatever it sets anew is one more change.
        """
        subject = {"model": self.model, "steps": self.steps}
        if self.run is None:
            return {"evaluation_of": subject, "fingerprints": dict(fingerprints)}
        trained, reward = self.run.facts(), {"reward": fingerprints["reward"]}
        overridden = [
            change.entry(self.steps)
            for change in find_changes(self.run, config, reward)
            if not change.name.startswith(_THE_EVALUATIONS_OWN)
        ]
        return {
            "evaluation_of": subject | {"changes": [*trained.get("changes", []), *overridden]},
            "fingerprints": trained.get("fingerprints", {}) | reward,
        }

    def holdout_has_moved(self, config: Config, counts: Mapping[str, Any]) -> bool:
        """Whether the data has changed, so that the holdout may now contain problems that were trained on."""
        if self.run is None or config.data.eval != "auto":
            return False
        if any(change["name"] == "data.eval" for change in self.run.facts().get("changes", [])):
            return True
        changes = find_changes(self.run, config, fingerprints_in({"data": counts}))
        reworded = any(not c.is_input and c.name.startswith(_SHAPE_THE_HOLDOUT) for c in changes)
        return not reworded and any(change.is_input for change in changes)

    def digest(self, config: Config, *more: str) -> str:
        """Of the settings that decide its scores. A key that a later release adds does not alter it."""
        return digest([chosen(asdict(config)), self.steps, *more])
