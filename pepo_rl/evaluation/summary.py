"""A run's evaluations, as the lines of scores.jsonl, in one measure for each set."""

from collections.abc import Mapping, Sequence
from typing import Any

from pepo_rl.evaluation.scores import caveats

Line = Mapping[str, Any]


def in_one_measure(lines: Sequence[Line]) -> list[dict[str, Any]]:
    """A set has an accuracy only if it has one at every step. Otherwise each step gives its mean score."""
    graded = {line["name"] for line in lines if not line.get("binary", True)}
    return [{**line, **_as_mean_score(line)} if line["name"] in graded else dict(line) for line in lines]


def summary_lines(scores: Sequence[Line], last_step: int) -> list[str]:
    """Each set's first and last evaluation, for the terminal."""
    lines, scores = [], in_one_measure(scores)
    moments = {0: "before", last_step: "after"}
    for name in dict.fromkeys(score["name"] for score in scores):
        own = [score for score in scores if score["name"] == name]
        ends = {moments.get(end["step"], f"at step {end['step']}"): end for end in (own[0], own[-1])}
        title, form = ("accuracy", "6.1%") if own[0].get("binary", True) else ("mean score", "6.3f")
        lines.append(f"{name} ({own[-1]['problems']} problems)")
        lines.append(_row(title, form, {when: end["accuracy"] for when, end in ends.items()}))
        for part in own[-1].get("parts", {}):
            means = {when: end.get("parts", {}).get(part) for when, end in ends.items()}
            lines.append(_row(f"part {part}", "6.3f", means))
        lines.append(_row("truncated", "6.1%", {when: end["truncated"] for when, end in ends.items()}))
        for when, end in ends.items():
            lines += [
                f"  {when}, {note}" for note in caveats(end.get("failures", {}), end.get("too_long", 0))
            ]
    return lines


def _as_mean_score(line: Line) -> dict[str, Any]:
    if "mean_score" not in line:  # the first release wrote it as `accuracy`
        return {"binary": False}
    return {"binary": False, "accuracy": line["mean_score"], "standard_error": line["mean_score_error"]}


def _row(title: str, form: str, values: Mapping[str, float | None]) -> str:
    figures = (f"{value:{form}} {when}" for when, value in values.items() if value is not None)
    return f"  {title:11} {', '.join(figures)}"
