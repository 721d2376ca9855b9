"""Finds runs and evaluations under some paths, and reads each one's final scores."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pepo_rl.errors import UserError
from pepo_rl.evaluation.published import MEAN, UNTRAINED
from pepo_rl.runs.folder import RunFolder
from pepo_rl.settings_diff import flatten

_OF_AN_UNTRAINED_MODEL = (
    *("seed", "model.", "data.", "reward.", "eval."),
    *("rollout.max_new_tokens", "rollout.temperature", "rollout.top_p", "rollout.top_k"),
)


@dataclass(frozen=True)
class Result:
    path: str
    settings: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]
    scores: dict[str, float]  # times 100: by set, and their mean


@dataclass(frozen=True)
class LeftOut:
    path: str
    reason: str


def read_results(paths: Sequence[str]) -> tuple[list[Result], list[LeftOut]]:
    outcomes = [_outcome(folder) for folder in find_runs(paths)]
    return [o for o in outcomes if isinstance(o, Result)], [o for o in outcomes if isinstance(o, LeftOut)]


def find_runs(paths: Sequence[str]) -> list[RunFolder]:
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        if not (found := list(_runs_under(Path(path).expanduser()))):
            cause = "holds no run" if Path(path).expanduser().is_dir() else "is not a folder"
            raise UserError(f"{path} {cause}; name a run's or a sweep's folder")
        folders |= {folder.path.resolve(): folder for folder in found}
    return list(folders.values())


def compared_settings(folder: RunFolder) -> dict[str, Any]:
    """By dotted key, as runs are grouped. An evaluation has those of the training that it scores."""
    subject, settings = folder.facts().get("evaluation_of"), flatten(folder.settings())
    if subject and not subject["steps"]:
        settings = {key: value for key, value in settings.items() if key.startswith(_OF_AN_UNTRAINED_MODEL)}
        settings["method"] = UNTRAINED
        if settings["data.eval"] != "auto":
            del settings["data.train"]
    if subject:  # by the model that training began from, so that a sweep's seeds fall in one row
        settings |= {"model.path": subject["model"], "run.steps": subject["steps"]}
    changes = folder.facts().get("changes", [])  # its config.yaml holds only the last of its settings
    history = [f"{change['name']} was {change['was']} to step {change['after_step']}" for change in changes]
    settings["run.changes"] = "; ".join(history) or None
    return settings | {"command": "eval" if subject else "train"}


def _runs_under(top: Path) -> Iterator[RunFolder]:
    seen = set()
    for parent, children, _ in os.walk(top, followlinks=True):
        folder = RunFolder(Path(parent))
        if folder.run_file.exists():
            yield folder
        goes_on = not folder.run_file.exists() and folder.path.resolve() not in seen  # links can form a loop
        seen.add(folder.path.resolve())
        children[:] = sorted(children) if goes_on else []


def _outcome(folder: RunFolder) -> Result | LeftOut:
    try:
        return _read(folder)
    except UserError as error:
        return LeftOut(str(folder.path), str(error))
    except (OSError, LookupError, TypeError, AttributeError) as error:
        return LeftOut(str(folder.path), f"its files are damaged ({error!r})")


def _read(folder: RunFolder) -> Result | LeftOut:
    path, facts, settings = str(folder.path), folder.facts(), compared_settings(folder)
    subject = facts.get("evaluation_of")
    if facts["status"] != "finished":
        progress = "" if subject else f" after {len(folder.metrics())} of {settings['run.steps']} steps"
        return LeftOut(path, f"not finished: {facts['status']}{progress}")

    last = [score for score in folder.scores() if score["step"] == settings["run.steps"]]
    scores = {score["name"]: 100 * score["accuracy"] for score in last}
    if not scores and folder.scores():
        return LeftOut(path, "its last step has no evaluation")
    if not scores and not folder.metrics():
        return LeftOut(path, "it has no step and no evaluation")
    scores = scores or {"last training reward": 100 * folder.metrics()[-1]["reward"]}
    return Result(path, settings, facts.get("fingerprints", {}), scores | {MEAN: fmean(scores.values())})
