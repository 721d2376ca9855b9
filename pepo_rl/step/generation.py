"""From prompts to graded rollouts. Each group is sent for grading as soon as it is generated."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np

from pepo_rl.algorithm.advantage import length_penalty
from pepo_rl.config import Config
from pepo_rl.futures import after
from pepo_rl.protocols import Engines
from pepo_rl.records import Completion, Ids, Order, Request, Response, Rollout, Verdict
from pepo_rl.rewards.health import FAILED, failure_score
from pepo_rl.rewards.pool import RewardPool

log = logging.getLogger(__name__)


class Generator:
    def __init__(
        self, engines: Engines, rewards: RewardPool, decode: Callable[[Ids], str], config: Config
    ) -> None:
        """`decode` leaves out the stop token, which is trained but not graded."""
        self._engines, self._rewards, self._decode, self._config = engines, rewards, decode, config
        self._keys = itertools.count()
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def start(self, orders: Sequence[Order]) -> list[Future[tuple[Rollout, ...]]]:
        requests = [Request(next(self._keys), o.prompt.ids, o.seeds, o.sampling) for o in orders]
        generating = zip(orders, self._engines.submit(requests), strict=True)
        return [after([generated], partial(self._grade, order)) for order, generated in generating]

    def _grade(self, order: Order, completions: Sequence[Completion]) -> Future[tuple[Rollout, ...]]:
        responses = [
            Response(
                self._text(order.prompt.ids, completion.response_ids),
                completion.finish_reason == "length",
                completion.response_ids.tolist(),
                completion.policy_version,
            )
            for completion in completions
        ]
        return after(
            [self._rewards.grade(order.prompt, responses)],
            lambda verdicts: _rollouts(order, completions, responses, self._settled(order, verdicts)),
        )

    def _settled(self, order: Order, verdicts: Sequence[Verdict]) -> list[Verdict]:
        for verdict in verdicts:
            score = verdict.parts.get(verdict.success_part, 0) if verdict.success_part else verdict.score
            if verdict.status in FAILED:
                self._warn_once(
                    "the reward failed on problem %s (%s). Such a response scores the lower of 0 and the "
                    "lowest score in its group; further failures are only counted",
                    order.prompt.problem.id,
                    verdict.detail,
                )
            elif verdict.status == "unscored":
                self._warn_once(
                    "the reward returned None on problem %s. Such a response is left out of its group's "
                    "baseline and of the loss, so return 0 for a wrong answer",
                    order.prompt.problem.id,
                )
            elif score not in (0, 1) and self._config.credit.success_threshold is None:
                self._warn_once(
                    "scores are not all 0 or 1 (one is %g), and any above 0 counts as a success, for PEPO "
                    "and for pass@k; set credit.success_threshold to choose",
                    score,
                )
        lowest = failure_score(verdicts)
        return [replace(v, score=lowest) if v.status in FAILED else v for v in verdicts]

    def _warn_once(self, message: str, *values: object) -> None:
        with self._lock:
            if message not in self._warned:
                self._warned.add(message)
                log.warning(message, *values)

    def _text(self, prompt_ids: Ids, response_ids: Ids) -> str:
        if not (prefill := self._config.data.prefill):
            return self._decode(response_ids)
        before = prompt_ids[-4:]  # by itself, a response can lose its leading space
        return prefill + self._decode(np.concatenate([before, response_ids]))[len(self._decode(before)) :]


def _rollouts(
    order: Order,
    completions: Sequence[Completion],
    responses: Sequence[Response],
    verdicts: Sequence[Verdict],
) -> tuple[Rollout, ...]:
    return tuple(
        Rollout(
            **vars(completion),
            **vars(verdict),
            prompt_ids=order.prompt.ids,
            problem_id=order.prompt.problem.id,
            source=order.prompt.source,
            group=order.group,
            sample=sample,
            response=response.text,
            reward=verdict.score
            + length_penalty(
                len(completion.response_ids), order.sampling.max_new_tokens, order.length_buffer
            ),
        )
        for sample, (completion, response, verdict) in enumerate(
            zip(completions, responses, verdicts, strict=True)
        )
    )
