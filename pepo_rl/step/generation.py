"""From prompts to graded rollouts. Each response is sent for grading as soon as its group is generated."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from pepo_rl.algorithm.advantage import length_penalty
from pepo_rl.protocols import Engines
from pepo_rl.records import Completion, Ids, Order, Request, Rollout, Verdict
from pepo_rl.rewards.health import FAILED, failure_score
from pepo_rl.rewards.pool import RewardPool

log = logging.getLogger(__name__)


class Generator:
    def __init__(
        self,
        engines: Engines,
        rewards: RewardPool,
        decode: Callable[[Ids], str],
        success_threshold: float | None = None,
    ) -> None:
        self._engines, self._rewards, self._decode = engines, rewards, decode
        self._keys = itertools.count()
        self._assumes_binary = success_threshold is None
        # Whichever thread takes one of these gives that warning, once.
        self._first_failure, self._first_partial_score = threading.Lock(), threading.Lock()

    def start(self, orders: Sequence[Order]) -> list[Future[tuple[Rollout, ...]]]:
        requests = [Request(next(self._keys), o.prompt.ids, o.seeds, o.sampling) for o in orders]
        results: list[Future[tuple[Rollout, ...]]] = [Future() for _ in orders]
        for order, generated, result in zip(orders, self._engines.submit(requests), results, strict=True):
            _after([generated], result, partial(self._grade, order, result))
        return results

    def _grade(self, order: Order, result: Future[Any], completions: Sequence[Completion]) -> None:
        texts = [self._text(completion) for completion in completions]
        verdicts = [
            self._rewards.submit(order.prompt, text, completion.finish_reason == "length")
            for completion, text in zip(completions, texts, strict=True)
        ]

        def finish(*given: Verdict) -> None:
            result.set_result(_rollouts(order, completions, texts, self._settled(order, given)))

        _after(verdicts, result, finish)

    def _settled(self, order: Order, verdicts: Sequence[Verdict]) -> list[Verdict]:
        failed = [verdict for verdict in verdicts if verdict.status in FAILED]
        if failed and self._first_failure.acquire(blocking=False):
            log.warning(
                "the reward failed on problem %s (%s). Such a response scores the lower of 0 and the lowest "
                "score in its group; further failures are only counted",
                order.prompt.problem.id,
                failed[0].detail,
            )
        partial_scores = [verdict.score for verdict in verdicts if verdict.score not in (0, 1)]
        if partial_scores and self._assumes_binary and self._first_partial_score.acquire(blocking=False):
            log.warning(
                "scores are not all 0 or 1 (one is %g), and any above 0 counts as a success, for PEPO and "
                "for pass@k; set credit.success_threshold to choose",
                partial_scores[0],
            )
        lowest = failure_score(verdicts)
        return [replace(v, score=lowest) if v.status in FAILED else v for v in verdicts]

    def _text(self, completion: Completion) -> str:
        # The stop token is trained but not graded, even where the tokenizer does not call it special.
        ids = completion.response_ids
        return self._decode(ids[:-1] if completion.finish_reason == "stop" else ids)


def _rollouts(
    order: Order, completions: Sequence[Completion], texts: Sequence[str], verdicts: Sequence[Verdict]
) -> tuple[Rollout, ...]:
    return tuple(
        Rollout(
            **vars(completion),
            prompt_ids=order.prompt.ids,
            problem_id=order.prompt.problem.id,
            source=order.prompt.source,
            group=order.group,
            sample=sample,
            response=text,
            status=verdict.status,
            detail=verdict.detail,
            score=verdict.score,
            reward=verdict.score
            + length_penalty(
                len(completion.response_ids), order.sampling.max_new_tokens, order.length_buffer
            ),
        )
        for sample, (completion, text, verdict) in enumerate(zip(completions, texts, verdicts, strict=True))
    )


def _after(inputs: Sequence[Future[Any]], result: Future[Any], action: Callable[..., None]) -> None:
    """Calls `action` with the inputs' values once all are in. Any failure lands in `result`."""
    remaining = threading.Semaphore(len(inputs) - 1)

    def arrived(_: Future[Any]) -> None:
        if not remaining.acquire(blocking=False):
            try:
                action(*(future.result() for future in inputs))
            except BaseException as error:
                result.set_exception(error)

    for future in inputs:
        future.add_done_callback(arrived)
