"""avg@k, pass@k and their error bars. The problem is the unit: its samples are not independent draws."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import comb, sqrt
from statistics import fmean, stdev

from pepo_rl.records import FAILED, Rollout


@dataclass(frozen=True)
class Score:
    """One set's result. Shares run from 0 to 1."""

    name: str
    problems: int
    samples: int  # per problem
    accuracy: float  # avg@samples: the mean score
    standard_error: float | None  # over problems; None with only one
    pass_at: dict[str, float]  # by k
    truncated: float
    verifier_failures: int
    breakdown: dict[str, dict[str, float]]  # column → its value → accuracy
    binary: bool = True  # every score was 0 or 1. If not, `accuracy` is a mean reward, and no share

    def describe(self) -> str:
        error, digits = self.standard_error, 1 if self.binary else 3
        margin = "" if error is None else f" ± {error * (100 if self.binary else 1):.{digits}f}"
        mean = f"accuracy {self.accuracy:.1%}" if self.binary else f"mean reward {self.accuracy:.3f}"
        return f"{self.name}: {mean}{margin}, truncated {self.truncated:.1%}"


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al., 2021)."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def summarise(
    name: str,
    groups: Sequence[Sequence[Rollout]],
    labels: Sequence[Mapping[str, str]],
    threshold: float = 0.0,
) -> Score:
    """`groups` and `labels` have one entry per problem. A sample passes with a score above `threshold`.

    Under a reward of several parts, accuracy is the share that pass. An unscored sample does not pass.
    """
    samples = len(groups[0])
    values = [
        [float(r.succeeded(threshold)) if r.success_part else r.score for r in group] for group in groups
    ]
    means = list(map(fmean, values))
    passes = [sum(rollout.succeeded(threshold) for rollout in group) for group in groups]
    ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
    parts: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for mean, problem_labels in zip(means, labels, strict=True):
        for column, value in problem_labels.items():
            parts[column][value].append(mean)
    rollouts = [rollout for group in groups for rollout in group]
    return Score(
        name=name,
        problems=len(groups),
        samples=samples,
        accuracy=fmean(means),
        standard_error=stdev(means) / sqrt(len(means)) if len(means) > 1 else None,
        pass_at={str(k): fmean(pass_at_k(samples, correct, k) for correct in passes) for k in ks},
        truncated=fmean(rollout.finish_reason == "length" for rollout in rollouts),
        verifier_failures=sum(rollout.status in FAILED for rollout in rollouts),
        breakdown={column: {v: fmean(part[v]) for v in sorted(part)} for column, part in parts.items()},
        binary=all(value in (0, 1) for group in values for value in group),
    )
