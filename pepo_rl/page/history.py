"""What a run has written so far, whether it is live, finished or failed, apart from its rollouts."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pepo_rl.errors import UserError
from pepo_rl.evaluation.results import LeftOut, Result, compared_settings, find_runs
from pepo_rl.records import Floats
from pepo_rl.runs.folder import RunFolder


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
    identity: Result  # with no scores, so that it groups with its seeds before it has finished
    steps: int
    metrics: dict[str, Series]
    accuracies: dict[str, Series]  # by evaluation set

    @property
    def settings(self) -> dict[str, Any]:
        return self.identity.settings


def read_histories(top: Path) -> tuple[list[History], list[LeftOut]]:
    histories, damaged = [], []
    for folder in find_runs([str(top)]):
        try:
            histories.append(_read(folder))
        except UserError as error:
            damaged.append(LeftOut(str(folder.path), str(error)))
        except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
            damaged.append(LeftOut(str(folder.path), f"its files are damaged ({error!r})"))
    if not histories:
        raise UserError(f"no run can be read; {damaged[0].path}: {damaged[0].reason}")
    return histories, damaged


def _read(folder: RunFolder) -> History:
    facts, settings, lines = folder.facts(), compared_settings(folder), folder.metrics()
    if missing := {"method", "seed", "run.steps"} - settings.keys():
        raise UserError(f"{folder.config_file} has no {min(missing)}")
    for line in lines:
        if line.get("response_length") and {"verifier_errors", "verifier_timeouts"} <= line.keys():
            line["responses"] = round(line["response_tokens"] / line["response_length"])
            line["verifier_failures"] = (line["verifier_errors"] + line["verifier_timeouts"]) / line[
                "responses"
            ]
    return History(
        folder=folder,
        status=str(facts["status"]),
        error=str(facts.get("error", "")),
        identity=Result(str(folder.path), settings, dict(facts.get("fingerprints", {})), {}),
        steps=len(lines),
        metrics=_by_name([(name, line["step"], value) for line in lines for name, value in line.items()]),
        accuracies=_by_name([(str(s["name"]), s["step"], s["accuracy"]) for s in folder.scores()]),
    )


def _by_name(entries: list[tuple[str, int, Any]]) -> dict[str, Series]:
    points: dict[str, dict[int, float]] = defaultdict(dict)
    for name, step, value in entries:
        if isinstance(value, int | float) and math.isfinite(value):
            points[name][int(step)] = value
    return {name: Series(*np.array(sorted(own.items()), float).T) for name, own in points.items()}
