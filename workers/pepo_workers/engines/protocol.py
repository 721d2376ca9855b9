"""What every rollout engine does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from pepo_rl.records import Completion, Floats, Ids, Request
from pepo_workers.specs import EngineSpec, Link
from pepo_workers.sync.buckets import Weight

Finished = tuple[int, tuple[Completion, ...]]  # a request's key, and one completion per seed


@dataclass
class Meter:
    """An engine's running counts."""

    tokens: int = 0
    response_passes: int = 0  # each pass counts once for every response that it extended
    recomputed_tokens: int = 0  # of responses that lost their cache, to preemption or between turns
    kv_peak: float = 0.0  # the largest share of the cache in use
    busy_seconds: float = 0.0


class Engine(Protocol):
    meter: Meter

    @property
    def busy(self) -> bool: ...

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues requests, to be started in order."""

    def step(self) -> list[Finished]:
        """Advances by about one token, and returns the requests whose samples have all ended."""

    def abort(self, keys: Sequence[int]) -> None: ...

    def score(self, prompt_ids: Ids, response_ids: Ids) -> Floats:
        """The response's logprobs at temperature 1. It does not wait for queued requests."""

    def connect(self, link: Link, first_rank: int) -> str | None:
        """Returns why the link cannot be used, where another kind may be tried."""

    def receive(self, version: int) -> list[list[int]]:
        """Loads weights from the link, and returns each device's checksums.

        A response that has begun goes on under them, with the cache that it has. No other reuses that cache.
        """

    def load(self, weights: Iterable[Weight], version: int) -> None:
        """As `receive`, from a learner in the same process."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


def check_fits(request: Request, spec: EngineSpec) -> None:
    """vLLM would shorten the response without a word."""
    needed = len(request.prompt_ids) + request.sampling.max_new_tokens
    if needed > spec.max_length:
        raise ValueError(f"a request needs {needed} tokens, but the engine was started for {spec.max_length}")
