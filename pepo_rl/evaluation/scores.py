"""avg@k, pass@k and their error bars. The problem is the unit: its samples are not independent draws."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import comb, sqrt
from statistics import fmean, stdev

from pepo_rl.algorithm.success import right_or_wrong
from pepo_rl.records import FAILED, UNGRADED, Rollout
from pepo_rl.rewards.health import Failures, count_failures, describe_failures, failed_calls, reward_outcomes

Groups = Sequence[Sequence[Rollout]]  # by problem
Measure = Callable[[Rollout], float | None]  # None leaves the response out


@dataclass(frozen=True)
class Score:
    """One set's result. Shares run from 0 to 1. A response with no score is in none of the means."""

    name: str
    problems: int
    samples: int  # per problem
    accuracy: float  # avg@samples: the share of successes where `binary`, and else the mean score
    standard_error: float | None  # over problems; None with only one
    pass_at: dict[str, float]  # by k; empty unless `binary`
    truncated: float
    verifier_failures: int  # responses with an error, a timeout or a missing score
    breakdown: dict[str, dict[str, float]]  # column → its value → accuracy
    binary: bool  # each response is either right or wrong, so there is an accuracy
    mean_score: float
    mean_score_error: float | None
    parts: dict[str, float]  # the mean of each part, unweighted, and of each number that one logged
    failures: Failures
    too_long: int  # problems that do not fit in the model, and score 0

    def describe(self) -> str:
        error, digits = self.standard_error, 1 if self.binary else 3
        margin = "" if error is None else f" ± {error * (100 if self.binary else 1):.{digits}f}"
        mean = f"accuracy {self.accuracy:.1%}" if self.binary else f"mean score {self.accuracy:.3f}"
        figures = [f"{mean}{margin}", f"truncated {self.truncated:.1%}"]
        parts = ", ".join(f"{name} {value:.3f}" for name, value in self.parts.items())
        notes = [f"parts: {parts}"] if parts else []
        return "; ".join(
            [f"{self.name}: {', '.join(figures)}", *notes, *caveats(self.failures, self.too_long)]
        )


def caveats(failures: Failures, too_long: int) -> list[str]:
    """What a reader of a score must know of the responses behind it."""
    notes = [f"failures: {describe_failures(failures)}"] if failures else []
    return notes + ([f"{too_long} problem(s) too long for the model counted as wrong"] if too_long else [])


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al., 2021)."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def passed(rollout: Rollout, threshold: float | None) -> bool | None:
    """Whether it is right, where the scores tell that. None if it has no deciding score."""
    if rollout.status in FAILED or not len(rollout.response_ids):
        return False
    return None if rollout.deciding_score is None else rollout.succeeded(threshold or 0.0)


def summarise(
    name: str,
    groups: Groups,
    labels: Sequence[Mapping[str, str]],
    threshold: float | None = None,
    *,
    first_release: bool = False,
) -> Score:
    """`groups` and `labels` have one entry per problem, and some response must have a score.

    A run that the first release began keeps its measure, so that its evaluations can be compared.
    """
    rollouts = [rollout for group in groups for rollout in group]
    generated = [rollout for rollout in rollouts if len(rollout.response_ids)]
    scores = _by_problem(groups, lambda rollout: None if rollout.status == "unscored" else rollout.score)
    passes = _by_problem(groups, lambda rollout: passed(rollout, threshold))
    decided = not generated or any(rollout.deciding_score is not None for rollout in generated)
    binary = decided and (threshold is not None or right_or_wrong(generated))
    if first_release:
        has_parts = any(rollout.success_part for rollout in rollouts)
        binary = bool(passes) if has_parts else all(rollout.score in (0, 1) for rollout in rollouts)
    values = passes if binary else scores
    by_label: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for place, own in values.items():
        for column, label in labels[place].items():
            by_label[column][label].append(fmean(own))
    names = dict.fromkeys(part for rollout in rollouts for part in rollout.parts)
    return Score(
        name=name,
        problems=len(groups),
        samples=len(groups[0]),
        accuracy=_mean(values),
        standard_error=_standard_error(values),
        pass_at=_pass_at(passes, len(groups[0])) if binary else {},
        truncated=fmean(rollout.finish_reason == "length" for rollout in rollouts),
        verifier_failures=sum(outcome.status in UNGRADED for outcome in reward_outcomes(groups)),
        breakdown={column: {v: fmean(own[v]) for v in sorted(own)} for column, own in by_label.items()},
        binary=binary,
        mean_score=_mean(scores),
        mean_score_error=_standard_error(scores),
        parts={part: _part_mean(groups, part) for part in names},
        failures=count_failures(failed_calls(rollouts)),
        too_long=sum(not len(group[0].response_ids) for group in groups),
    )


def _by_problem(groups: Groups, measure: Measure) -> dict[int, list[float]]:
    values = ([value for value in map(measure, group) if value is not None] for group in groups)
    return {place: own for place, own in enumerate(values) if own}


def _mean(values: Mapping[int, Sequence[float]]) -> float:
    return fmean(map(fmean, values.values()))


def _standard_error(values: Mapping[int, Sequence[float]]) -> float | None:
    return stdev(map(fmean, values.values())) / sqrt(len(values)) if len(values) > 1 else None


def _part_mean(groups: Groups, part: str) -> float:
    return _mean(_by_problem(groups, lambda r: r.parts.get(part) if len(r.response_ids) else 0.0))


def _pass_at(passes: Mapping[int, Sequence[float]], samples: int) -> dict[str, float]:
    """Each over the problems that have k scored responses."""
    counts = [(len(own), int(sum(own))) for own in passes.values()]
    ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
    chances = {k: [pass_at_k(scored, correct, k) for scored, correct in counts if scored >= k] for k in ks}
    return {str(k): fmean(own) for k, own in chances.items() if own}
