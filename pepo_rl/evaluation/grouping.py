"""Puts runs that differ only by seed in one group, and finds the settings that tell the groups apart."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pepo_rl.evaluation.results import LeftOut, Result
from pepo_rl.settings_diff import decisive

Methods = Mapping[str, Mapping[str, Any]]  # what each method sets

_FIRST = ("model.path", "method")
_ALSO_DECIDE_A_SCORE = ("run.steps", "eval.samples", "eval.temperature", "eval.top_p")
# A fingerprint is a setting of its own only where a file changed while these settings did not.
_FINGERPRINTS_FOLLOW = {
    "model": ("model.path",),
    "data": ("data.", "model.", "reward."),
    "reward": ("data.", "reward."),
    "credit": ("credit.name", "credit.function"),
}


@dataclass(frozen=True)
class SeedGroup:
    settings: dict[str, Any]
    chosen: dict[str, str]  # the same, comparable, and "" for a value that the method implies
    results: list[Result]


def group_runs(
    results: Sequence[Result], methods: Methods
) -> tuple[list[str], list[SeedGroup], list[LeftOut]]:
    """The keys that differ, the groups, and the runs that only repeat another's seed."""
    keys = {key for r in results for key in decisive(r.settings) if key != "seed"} | set(_ALSO_DECIDE_A_SCORE)
    twins = _partition(results, keys | {"seed"})
    # Runs alike in all that decides a result were told apart on purpose, as in a sweep over engines.
    keys |= {key for same in twins for key in _differing(r.settings for r in same) if key != "run.dir"}
    files = [
        name
        for name, prefixes in _FINGERPRINTS_FOLLOW.items()
        for same in _partition(results, {key for key in keys if key.startswith(prefixes)})
        if name in _differing(result.fingerprints for result in same)
    ]

    groups: dict[str, SeedGroup] = {}
    repeats = []
    for result in results:
        settings = {key: value for key, value in result.settings.items() if key in keys}
        settings |= {f"{name}.fingerprint": v for name, v in result.fingerprints.items() if name in files}
        implied = methods.get(settings["method"], {})
        chosen = {k: "" if k in implied and implied[k] == v else _text(v) for k, v in settings.items()}
        group = groups.setdefault(_text([settings, sorted(result.scores)]), SeedGroup(settings, chosen, []))
        if twin := next((r for r in group.results if r.settings["seed"] == result.settings["seed"]), None):
            repeats.append(LeftOut(result.path, f"it repeats the settings and the seed of {twin.path}"))
        else:
            group.results.append(result)

    differing = _differing(group.chosen for group in groups.values()) | {"method"}
    differing |= {
        key  # a rule's arguments differ by being absent too
        for group in groups.values()
        for key in group.settings
        if key.startswith("credit.args.") and not all(key in other.settings for other in groups.values())
    }
    shown = [key for key in _FIRST if key in differing] + sorted(differing - set(_FIRST))
    return shown, sorted(groups.values(), key=lambda g: [_order(g.settings.get(k)) for k in shown]), repeats


def _differing(mappings: Iterable[Mapping[str, Any]]) -> set[str]:
    values = defaultdict(set)
    for mapping in mappings:
        for key, value in mapping.items():
            values[key].add(_text(value))
    return {key for key in values if len(values[key]) > 1}


def _partition(results: Sequence[Result], keys: set[str]) -> list[list[Result]]:
    parts = defaultdict(list)
    for result in results:
        parts[_text({key: result.settings.get(key) for key in keys})].append(result)
    return list(parts.values())


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("-inf"), _text(value))
