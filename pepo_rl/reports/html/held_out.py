"""Each evaluation set's score, and its problems with a response from before training and one from after."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pepo_rl.reports.history import History
from pepo_rl.reports.html.markup import deflated, embedded
from pepo_rl.runs.folder import samples_file
from pepo_rl.runs.migrations import lift_sample
from pepo_rl.runs.records import Score

_LONGEST_TEXT = 4000  # characters. A longer text keeps its start and its end
_SHOWN = ("score", "status", "finish_reason")


@dataclass(frozen=True)
class Headline:
    name: str
    scores: list[dict[str, float]]  # the first and the latest
    parts: list[tuple[str, list[float]]]  # each one's mean, at those steps
    caveats: list[str]


def headlines(run: History) -> list[Headline]:
    lines = {(line.name, line.step): line for line in run.folder.scores()}
    return [
        _headline(run, name, own)
        for name in run.accuracies
        if (own := [lines[name, step] for step in _ends(run, name) if (name, step) in lines])
    ]


def _headline(run: History, name: str, lines: list[Score]) -> Headline:
    scores = []
    for line in lines:
        accuracy, error = line.measure(binary=name not in run.mean_rewards)
        figures = {key: getattr(line, key) for key in ("step", "truncated", "problems", "samples")}
        scores.append(figures | {"accuracy": accuracy} | ({} if error is None else {"standard_error": error}))
    return Headline(
        name,
        scores=scores,
        parts=[
            (part[:200], [line.parts[part] for line in lines if part in line.parts])
            for part in lines[-1].parts
        ],
        caveats=[_short(f"At step {line.step}, {note}.") for line in lines for note in line.caveats],
    )


def held_out_lines(runs: Sequence[History], room: int) -> Iterator[str]:
    """A line for each set of each run, with an equal share of the room."""
    sets = [(place, run, name) for place, run in enumerate(runs) for name in run.accuracies]
    for place, run, name in sets:
        steps, graded = _ends(run, name), name in run.mean_rewards
        threshold = None if graded else run.settings.get("credit.success_threshold") or 0
        line: dict[str, Any] = {"run": place, "set": name[:200], "steps": steps, "graded": graded}
        try:
            sides = [_problems(samples_file(run.folder.samples(step), name), threshold) for step in steps]
        except FileNotFoundError:
            continue
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            sides, line["damage"] = [{}], repr(error)[:200]
        problems = [
            texts | {"sides": [side[key][1] if key in side else None for side in sides]}
            for key, (texts, _) in sides[-1].items()
        ]
        line["total"], share = len(problems), room // len(sets)
        while len(text := embedded(line | {"packed": deflated(embedded(problems))})) > share and problems:
            problems = problems[: min(len(problems) * share // len(text), len(problems) * 9 // 10)]
        if len(text) <= share:
            yield text


def _ends(run: History, name: str) -> list[int]:
    steps = run.accuracies[name].steps
    return sorted({int(steps[0]), int(steps[-1])})


def _problems(path: Path, threshold: float | None) -> dict[str, tuple[dict[str, str], dict[str, Any]]]:
    """By id: the problem's texts; and its first response, with a count of any successes."""
    problems: dict[str, tuple[dict[str, str], dict[str, Any]]] = {}
    with path.open(encoding="utf-8") as file:
        for row in map(partial(json.loads, parse_constant=str), file):
            success = None if threshold is None else lift_sample(row, threshold)["success"]
            if (key := _short(row["problem_id"])) not in problems:
                side = {name: row[name] for name in _SHOWN} | {"response": _short(row["response"])}
                side |= {"success": success, "successes": 0, "samples": 0}
                texts = {name: _short(row.get(name) or "") for name in ("question", "answer")}
                problems[key] = texts | {"id": key}, side
            problems[key][1]["successes"] += bool(success)
            problems[key][1]["samples"] += 1
    return problems


def _short(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[… left out …]\n{text[-half:]}"
