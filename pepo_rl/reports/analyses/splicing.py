"""The intervention's decoding: a base model writes, and a checkpoint samples the top-scoring tokens."""

import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace

import numpy as np

from pepo_rl.protocols import Engines
from pepo_rl.records import Completion, Floats, Ids, Request
from pepo_rl.reports.analyses.measures import proximal
from pepo_rl.seeds import derive_seed

_STRIDE = 32  # positions judged per draft. More would be thrown away at a change; fewer cost more requests


@dataclass(frozen=True)
class Criterion:
    name: str  # H or e
    window: int
    tau: float

    @property
    def reach(self) -> int:
        """How many tokens on each side a position's score depends on."""
        return self.window // 2 if self.name == "e" else 0

    def scores(self, entropies: Floats) -> Floats:
        return proximal(entropies, self.window, self.tau) if self.name == "e" else entropies.astype(float)


@dataclass(frozen=True, eq=False)
class _Need:
    """Tokens that one of the two models is to add to the response so far."""

    engines: Engines
    after: Ids
    tokens: int


_Writing = Generator[_Need, Completion, Completion]


class Splicer:
    """Offers the engines' protocol, so that its responses are graded and scored as any model's are.

    A completion's entropies are all the base model's, as are its logprobs but for those of changed tokens.
    """

    def __init__(
        self, base: Engines, checkpoint: Engines, criterion: Criterion, threshold: float, at_once: int
    ) -> None:
        """`at_once` bounds the responses under way, so that their prefixes can stay in an engine's cache."""
        self._base, self._checkpoint, self._at_once = base, checkpoint, at_once
        self._criterion, self._threshold = criterion, threshold
        self.replaced = 0  # tokens that the checkpoint sampled
        self.changed = 0  # those of them that were not the base model's token

    def submit(self, requests: Sequence[Request]) -> list[Future[tuple[Completion, ...]]]:
        """Unlike an engine's, it returns when every response has ended."""
        written = iter(self._write_all([(request, seed) for request in requests for seed in request.seeds]))
        futures: list[Future[tuple[Completion, ...]]] = [Future() for _ in requests]
        for request, future in zip(requests, futures, strict=True):
            future.set_result(tuple(next(written) for _ in request.seeds))
        return futures

    def score(self, prompt_ids: Ids, response_ids: Ids) -> list[Floats]:
        return self._base.score(prompt_ids, response_ids)

    def abandon(self) -> None:
        self._base.abandon()
        self._checkpoint.abandon()

    def _write(self, limit: int) -> _Writing:
        """One response. What follows the `judged` tokens is a draft, which a changed token cuts off."""
        reach, judged = self._criterion.reach, 0
        text = yield _Need(self._base, np.empty(0, np.int32), min(reach + _STRIDE, limit))
        while True:
            length = len(text.response_ids)
            ended = text.finish_reason == "stop" or length == limit
            if ended and judged == length:
                return text
            if not ended and length <= judged + reach:
                wanted = min(judged + reach + _STRIDE, limit) - length
                text = _joined(text, length, (yield _Need(self._base, text.response_ids, wanted)))
                continue
            start, first, judged = max(judged - reach, 0), judged, length if ended else length - reach
            scores = self._criterion.scores(text.entropies[start:])[first - start : judged - start]
            for place in (first + np.flatnonzero(scores >= self._threshold)).tolist():
                token = yield _Need(self._checkpoint, text.response_ids[:place], 1)
                differs = bool(token.response_ids[0] != text.response_ids[place])
                self.replaced += 1
                self.changed += differs
                if differs or token.finish_reason == "stop":
                    text = _joined(text, place, replace(token, entropies=text.entropies[place : place + 1]))
                    judged = place + 1
                    break

    def _write_all(self, responses: Sequence[tuple[Request, int]]) -> list[Completion]:
        """Sends the needs of all responses that are ready together, without waiting for the slowest."""
        writers = [self._write(request.sampling.max_new_tokens) for request, _ in responses]
        turns, keys = [itertools.count() for _ in responses], itertools.count()

        def request_for(index: int, need: _Need) -> Request:
            request, seed = responses[index]
            return Request(
                next(keys),
                np.concatenate([request.prompt_ids, need.after]),
                (derive_seed(seed, "splice", next(turns[index])),),
                replace(request.sampling, max_new_tokens=need.tokens),
            )

        unstarted = iter(range(len(responses)))
        needs: dict[int, _Need] = {}
        pending: dict[Future[tuple[Completion, ...]], int] = {}
        written: dict[int, Completion] = {}
        while len(written) < len(responses):
            for index in itertools.islice(unstarted, self._at_once - len(pending) - len(needs)):
                needs[index] = next(writers[index])
            for engines in (self._checkpoint, self._base):
                if batch := [index for index, need in needs.items() if need.engines is engines]:
                    futures = engines.submit([request_for(index, needs.pop(index)) for index in batch])
                    pending.update(zip(futures, batch, strict=True))
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                index = pending.pop(future)
                try:
                    needs[index] = writers[index].send(future.result()[0])
                except StopIteration as end:
                    written[index] = end.value
        return [written[index] for index in range(len(responses))]


def _joined(text: Completion, kept: int, more: Completion) -> Completion:
    return replace(
        more,
        response_ids=np.concatenate([text.response_ids[:kept], more.response_ids]),
        logprobs=np.concatenate([text.logprobs[:kept], more.logprobs]),
        entropies=np.concatenate([text.entropies[:kept], more.entropies]),
    )
