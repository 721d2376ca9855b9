"""What a run or an evaluation has written so far, apart from its rollouts. It may be live, or have failed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pepo_rl.errors import UserError
from pepo_rl.evaluation.published import UNTRAINED
from pepo_rl.records import Floats
from pepo_rl.rewards.settings import RewardConfig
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
    mean_rewards: set[str]  # the sets that have no accuracy, for which `accuracies` holds the mean score
    mean_scores: dict[str, Series]  # by set
    parts: dict[str, dict[str, Series]]  # by set, the mean of each of the reward's parts
    failures: int  # calls of the reward or of a tool that gave no result, in its last evaluation

    @property
    def path(self) -> str:
        return str(self.folder.path)

    @property
    def is_evaluation(self) -> bool:
        return self.settings["command"] == "eval"

    def without_accuracy(self, sets: set[str]) -> "History":
        """With the mean score of these sets, at every step."""
        sets = sets & self.accuracies.keys()
        means = {name: self.mean_scores[name] for name in sets}
        return replace(self, accuracies=self.accuracies | means, mean_rewards=self.mean_rewards | sets)


def read_history(folder: RunFolder) -> History:
    facts, settings, lines = folder.facts(), _settings(folder), folder.metrics()
    metrics = _by_name(_metrics(folder.metrics_file, lines))
    accuracies = _by_name(_accuracies(folder.scores_file, scores := folder.scores()))
    status = _field(folder.run_file, facts, "status", str)
    mean_rewards = {score["name"] for score in scores if not score.get("binary", True)}
    try:
        parts, failures = _parts(folder.scores_file, scores), _last_failures(scores)
    except (TypeError, AttributeError) as error:
        raise UserError(f"{folder.scores_file} is damaged ({error!r})") from error
    try:
        if settings.get("edition", 1) == 1 and "evaluation_of" not in facts:
            settings |= _old_success(settings, graded=bool(mean_rewards))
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
        mean_rewards=set(),
        mean_scores=_by_name(_accuracies(folder.scores_file, scores, "mean_score")),
        parts=parts,
        failures=failures,
    ).without_accuracy(mean_rewards)


def _old_success(settings: Mapping[str, Any], *, graded: bool) -> dict[str, Any]:
    """The first release's meaning of a success, as settings, so that its runs pool only with their like."""
    keys = ("name", "function", "weights", "success")
    reward = RewardConfig(**{key: settings[f"reward.{key}"] for key in keys})
    above = {"credit.success_threshold": settings["credit.success_threshold"] or 0.0}
    if len(reward.parts) > 1:
        return above | {"reward.success": reward.first_release_decider.name}
    return above if graded else {}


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


def _metrics(path: Path, lines: Sequence[dict[str, Any]]) -> Iterator[_Entry]:
    """Adds `responses`, and the share of them that are `verifier_failures`."""
    counted = {
        name for line in lines if isinstance(line, dict) for name in line if name.startswith("failures/")
    }
    for line in lines:
        step = _field(path, line, "step", int)
        numbers: dict[str, float] = dict.fromkeys(sorted(counted), 0)  # a step writes only those that it had
        numbers |= {name: _field(path, line, name, int, float) for name in line if line[name] is not None}
        needed = {"response_tokens", "verifier_errors", "verifier_timeouts"}
        if numbers.get("response_length") and needed <= numbers.keys():
            responses = numbers["response_tokens"] / numbers["response_length"]
            failures = numbers["verifier_errors"] + numbers["verifier_timeouts"]
            numbers |= {"responses": round(responses, 0), "verifier_failures": failures / max(responses, 1)}
        yield from ((name, step, value) for name, value in numbers.items() if math.isfinite(value))


def _accuracies(path: Path, lines: Iterable[dict[str, Any]], measure: str = "accuracy") -> Iterator[_Entry]:
    """The first release wrote the mean score as `accuracy`."""
    for line in lines:
        _field(path, line, "name", str)
        value = _finite(path, line, measure if measure in line else "accuracy")
        yield line["name"], _field(path, line, "step", int), value


def _parts(path: Path, lines: Iterable[dict[str, Any]]) -> dict[str, dict[str, Series]]:
    entries = defaultdict(list)
    for line in lines:
        parts = line.get("parts", {})
        entries[line["name"]] += [(part, line["step"], _finite(path, parts, part)) for part in parts]
    return {name: _by_name(own) for name, own in entries.items()}


def _last_failures(lines: Sequence[dict[str, Any]]) -> int:
    last = [line for line in lines if line["step"] == lines[-1]["step"]]
    return sum(
        sum(sum(own.values()) for own in line.get("failures", {}).values())
        or line.get("verifier_failures", 0)
        for line in last
    )


def _finite(path: Path, record: Any, name: str) -> float:
    if not math.isfinite(value := _field(path, record, name, int, float)):
        raise UserError(f"{path} is damaged: its {name} is {value}")
    return value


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
