"""What a run or an evaluation has written so far, apart from its rollouts. It may be live, or have failed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pepo_rl.errors import UserError
from pepo_rl.evaluation.published import UNTRAINED
from pepo_rl.records import Floats
from pepo_rl.runs.changes import fingerprints_in
from pepo_rl.runs.folder import RunFolder
from pepo_rl.settings.diff import DEFAULTS, flatten

_NEEDED = {"method": str, "seed": int, "model.path": str, "run.steps": int}
_OF_AN_UNTRAINED_MODEL = (
    *("seed", "run.name", "model.", "data.", "reward.", "eval."),
    *("rollout.max_new_tokens", "rollout.temperature", "rollout.top_p", "rollout.top_k"),
    *("rollout.tools", "rollout.environment", "rollout.max_turns"),
)

_Entry = tuple[str, int, float]  # a name, a step and a value


@dataclass(frozen=True, eq=False)
class Series:
    """Never empty, and finite."""

    steps: Floats
    values: Floats


@dataclass(frozen=True, eq=False)
class History:
    folder: RunFolder
    status: str
    error: str  # why it failed
    settings: dict[str, Any]  # by dotted key. An evaluation has those of the training that it scores
    fingerprints: dict[str, str]
    sets: list[str]  # those that it is to be evaluated on
    steps: int
    metrics: dict[str, Series]
    accuracies: dict[str, Series]  # by evaluation set
    mean_rewards: set[str]  # the sets whose scores are not all 0 or 1, so that their accuracy is no share

    @property
    def path(self) -> str:
        return str(self.folder.path)

    @property
    def is_evaluation(self) -> bool:
        return self.settings["command"] == "eval"


def read_history(folder: RunFolder) -> History:
    facts, settings, lines = folder.facts(), _settings(folder), folder.metrics()
    metrics = _by_name(_metrics(folder.metrics_file, lines))
    accuracies = _by_name(_accuracies(folder.scores_file, scores := folder.scores()))
    status = _field(folder.run_file, facts, "status", str)
    try:
        sets, fingerprints = list(facts.get("data", {}).get("eval", {})), fingerprints_in(facts)
        settings = _as_compared(settings, facts)
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{folder.run_file} is damaged ({error!r})") from error
    folder.warn_of_gaps()
    return History(
        folder=folder,
        status=status,
        error=str(facts.get("error", "")),
        settings=settings,
        fingerprints=fingerprints,
        sets=sets,
        steps=len(lines),
        metrics=metrics,
        accuracies=accuracies,
        mean_rewards={score["name"] for score in scores if not score.get("binary", True)},
    )


def _settings(folder: RunFolder) -> dict[str, Any]:
    """A key that is newer than the run has its default."""
    saved = folder.settings()
    if isinstance(data := saved.get("data"), dict):
        # A source written as a dict is one value. Flattened, it would have keys that other runs lack.
        data |= {key: [value] for key, value in data.items() if isinstance(value, dict)}
    settings = flatten(saved)
    for key, kind in _NEEDED.items():
        _field(folder.config_file, settings, key, kind)
    return DEFAULTS | settings


def _as_compared(settings: dict[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    subject = facts.get("evaluation_of")
    if subject and not subject["steps"]:
        settings = {key: value for key, value in settings.items() if key.startswith(_OF_AN_UNTRAINED_MODEL)}
        settings["method"] = UNTRAINED
        if settings["data.eval"] != "auto":
            del settings["data.train"]
    if subject:  # by the model that training began from, so that a sweep's seeds fall in one row
        settings |= {"model.path": subject["model"], "run.steps": subject["steps"]}
    changes = (subject or facts).get("changes", [])  # config.yaml holds only the last of the settings
    history = [f"{change['name']} was {change['was']} to step {change['after_step']}" for change in changes]
    return settings | {"run.changes": "; ".join(history) or None, "command": "eval" if subject else "train"}


def _metrics(path: Path, lines: Iterable[dict[str, Any]]) -> Iterator[_Entry]:
    """Adds `responses`, and the share of them that are `verifier_failures`."""
    for line in lines:
        step = _field(path, line, "step", int)
        numbers = {name: _field(path, line, name, int, float) for name in line if line[name] is not None}
        needed = {"response_tokens", "verifier_errors", "verifier_timeouts"}
        if numbers.get("response_length") and needed <= numbers.keys():
            responses = numbers["response_tokens"] / numbers["response_length"]
            failures = numbers["verifier_errors"] + numbers["verifier_timeouts"]
            numbers |= {"responses": round(responses, 0), "verifier_failures": failures / max(responses, 1)}
        yield from ((name, step, value) for name, value in numbers.items() if math.isfinite(value))


def _accuracies(path: Path, lines: Iterable[dict[str, Any]]) -> Iterator[_Entry]:
    for line in lines:
        if not math.isfinite(accuracy := _field(path, line, "accuracy", int, float)):
            raise UserError(f"{path} is damaged: its accuracy is {accuracy}")
        yield _field(path, line, "name", str), _field(path, line, "step", int), accuracy


def _field(path: Path, record: Any, name: str, *kinds: type) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise UserError(f"{path} is damaged: it has no {name}")
    if type(record[name]) not in kinds:
        raise UserError(f"{path} is damaged: its {name} is {record[name]!r:.100}")
    return record[name]


def _by_name(entries: Iterable[_Entry]) -> dict[str, Series]:
    points: dict[str, dict[int, float]] = defaultdict(dict)
    for name, step, value in entries:
        points[name][step] = value
    return {name: Series(*np.array(sorted(own.items()), float).T) for name, own in points.items()}
