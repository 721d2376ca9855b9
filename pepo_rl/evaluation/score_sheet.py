"""One evaluation's scores as a table, beside the paper's."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from pepo_rl.config import Config
from pepo_rl.evaluation.evaluator import protocol
from pepo_rl.evaluation.published import BENCHMARKS, MEAN, UNTRAINED, papers_model, papers_scores
from pepo_rl.evaluation.scores import Score
from pepo_rl.evaluation.subject import Subject


def score_sheet(
    config: Config, subject: Subject, scores: Sequence[Score]
) -> tuple[list[list[str]], list[str]]:
    """The rows, which may be short, and the notes under them."""
    method = config.method if subject.run else UNTRAINED
    model = papers_model(config.recipe, subject.model)
    paper = papers_scores(config.recipe, model, method) if model else {}
    binary = all(score.binary for score in scores)
    header = [
        "set",
        "problems",
        "k",
        "avg@k" if binary else "100 × mean reward",
        "± s.e.",
        "pass@k",
        "truncated",
    ]
    rows = [row for score in scores for row in _rows(score, paper, config)]
    notes = ["In percent; the standard error is over problems.", *(_note(score, config) for score in scores)]
    if len(scores) > 1:
        comparable = {score.name for score in scores} == set(BENCHMARKS)
        mean = _percent(fmean(score.accuracy for score in scores))
        rows.append([MEAN, "", "", mean, "", "", "", _figure(paper.get(MEAN) if comparable else None)])
    if any(cell for row in rows for cell in row[len(header) :]):
        header.append("paper")
        notes.append(f"paper: {model}, {method}, as published by Kim and Kwak (arXiv 2609.39402)")
    return [header, *rows], notes


def _rows(score: Score, paper: Mapping[str, float], config: Config) -> list[list[str]]:
    counts = [score.name, str(score.problems), str(score.samples)]
    passes = score.pass_at[str(score.samples)] if _knows_success(score, config) else None
    shares = (score.accuracy, score.standard_error, passes, score.truncated)
    return [[*counts, *map(_percent, shares), _figure(paper.get(score.name))]] + [
        [f"  {column}: {part}", "", "", _percent(accuracy)]
        for column, parts in score.breakdown.items()
        for part, accuracy in parts.items()
    ]


def _note(score: Score, config: Config) -> str:
    _, sampling = protocol(score.name, config)
    sampler = f"temperature {sampling.temperature:g}, top-p {sampling.top_p:g}"
    sampler = sampler if sampling.temperature else "greedy"
    note = f"{score.name}: {sampler}, at most {sampling.max_new_tokens} tokens"
    if score.verifier_failures:
        note += (
            f"; the verifier failed on {score.verifier_failures} responses, which got the lowest score, or 0"
        )
    if not _knows_success(score, config):
        note += "; its scores are not all 0 or 1, so pass@k needs credit.success_threshold"
    return note


def _knows_success(score: Score, config: Config) -> bool:
    return score.binary or config.credit.success_threshold is not None


def _percent(share: float | None) -> str:
    return _figure(None if share is None else 100 * share)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
