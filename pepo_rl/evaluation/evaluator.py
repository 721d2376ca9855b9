"""Generates and grades the evaluation sets, each under its own protocol."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pepo_rl.config import Config
from pepo_rl.errors import RunError
from pepo_rl.evaluation.scores import Score, summarise
from pepo_rl.records import FAILED, UNGRADED, Order, Problem, Prompt, Rollout, Sampling
from pepo_rl.rewards.health import VerdictWatch, failure_score
from pepo_rl.runs.files import replacing
from pepo_rl.runs.folder import samples_file
from pepo_rl.seeds import derive_seed
from pepo_rl.step.generation import Generator

log = logging.getLogger(__name__)

_SAMPLES = {"aime24": 16, "aime25": 16, "amc": 16}
_SAMPLERS = {"livecodebench": (0.2, 0.95)}  # temperature, top-p
_SAMPLE_COLUMNS = ("problem_id", "sample", "response", "score", "status", "detail", "finish_reason")
_EPISODE_COLUMNS = ("turns", "tool_calls", "tool_errors", "messages")


@dataclass(frozen=True)
class Evaluation:
    score: Score
    problems: list[Problem]
    groups: list[tuple[Rollout, ...]]  # one for each problem


def protocol(name: str, config: Config) -> tuple[int, Sampling]:
    """Samples per problem, and the sampler, for the set of this name."""
    rollout, chosen = config.rollout, config.eval
    temperature, top_p = _SAMPLERS.get(name, (rollout.temperature, rollout.top_p))
    temperature = temperature if chosen.temperature is None else chosen.temperature
    top_k = 0 if name in _SAMPLERS else rollout.top_k
    samples = chosen.samples or (_SAMPLES.get(name, 1) if temperature else 1)
    return samples, Sampling(rollout.max_new_tokens, temperature, chosen.top_p or top_p, top_k)


class Evaluator:
    def __init__(
        self,
        config: Config,
        sets: Mapping[str, Sequence[Prompt]],
        generator: Generator,
        done: Collection[int] = (),
    ) -> None:
        """`done` holds the steps that a resumed run has evaluated already."""
        self._config, self._sets, self._generator, self._done = config, sets, generator, done

    def if_due(self, step: int) -> list[Evaluation]:
        every = self._config.eval.every
        due = step in (0, self._config.run.steps) or (every and step % every == 0)
        if not (due and self._sets) or step in self._done:
            return []
        if step == 0:
            log.info("Evaluating the model before training")
        return self.evaluate(leave_out_failed=self._config.reward.max_error_share == 1)

    def evaluate(self, *, leave_out_failed: bool = False) -> list[Evaluation]:
        """A set on which the reward mostly failed has no score, which is an error unless it is left out."""
        orders = {name: self._orders(name) for name in self._sets}
        # Together, so that there is one long tail and not many.
        started = {name: self._generator.start(orders[name]) for name in orders}
        evaluations = []
        for name in orders:
            groups = [future.result() for future in started[name]]
            rollouts = [rollout for group in groups for rollout in group]
            VerdictWatch(self._config.reward).observe(rollouts)
            failed = [rollout for rollout in rollouts if rollout.status in FAILED]
            if 2 * len(failed) <= len(rollouts):
                lowest = failure_score(rollouts)  # of the set, as a problem may have only one response
                # Leaving out the ungraded responses would raise the score.
                groups = [
                    tuple(replace(r, score=lowest) if r.status in UNGRADED else r for r in g) for g in groups
                ]
                evaluations.append(self._evaluation(name, orders[name], groups))
                continue
            cause = (
                f"{name} has no score, as the reward failed on {len(failed)} of its {len(rollouts)} "
                f"responses. The last failure: {failed[-1].detail}"
            )
            if not leave_out_failed:
                raise RunError(cause)
            log.warning("%s", cause)
        return evaluations

    def _orders(self, name: str) -> list[Order]:
        samples, sampling = protocol(name, self._config)
        seed = self._config.seed
        return [
            Order(
                prompt,
                place,
                tuple(derive_seed(seed, "eval", name, place, i) for i in range(samples)),
                sampling,
            )
            for place, prompt in enumerate(self._sets[name])
        ]

    def _evaluation(
        self, name: str, orders: Sequence[Order], groups: list[tuple[Rollout, ...]]
    ) -> Evaluation:
        problems = [order.prompt.problem for order in orders]
        labels = [
            {column: str(problem.columns.get(column)) for column in ("difficulty", "platform")}
            if "platform" in problem.columns  # LiveCodeBench's layout, under whatever name
            else {}
            for problem in problems
        ]
        score = summarise(name, groups, labels, self._config.credit.success_threshold or 0.0)
        return Evaluation(score, problems, groups)


def write_samples(folder: Path, evaluations: Sequence[Evaluation]) -> None:
    """Every graded sample, in one JSONL file per set."""
    for evaluation in evaluations:
        path = samples_file(folder, evaluation.score.name)
        with replacing(path) as draft, draft.open("w") as file:
            for problem, group in zip(evaluation.problems, evaluation.groups, strict=True):
                for rollout in group:
                    row = {column: getattr(rollout, column) for column in _SAMPLE_COLUMNS}
                    row |= {"answer": problem.answer, "tokens": len(rollout.response_ids)}
                    row |= {"question": problem.messages[-1]["content"]}
                    row |= {"success_part": rollout.success_part} if rollout.success_part else {}
                    row |= {"parts": rollout.parts} if rollout.parts else {}
                    if episode := rollout.episode:
                        row |= {name: getattr(episode, name) for name in _EPISODE_COLUMNS}
                    file.write(json.dumps(row) + "\n")
