"""Engines and learners that compute nothing, and take the time that the cost model gives them."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from pepo_rl.records import Completion, FinishReason, Floats, Ids, MicroBatch, PackedRow, Request, Sums
from pepo_workers.cluster.workers import Role, Worker, WorkerHost
from pepo_workers.engines.protocol import Finished, Meter
from pepo_workers.engines.runner import EngineRunner
from pepo_workers.planning.cost import CostModel
from pepo_workers.specs import EngineSpec

_STRETCH = 0.1  # seconds of passes that an engine takes at once, unless a response ends


@dataclass(eq=False)
class _Response:
    request: Request
    sample: int
    length: int
    generated: int = 0
    version: int = 0


class SimulatedEngine:
    """A scheduler like vLLM's: it starts what fits and preempts the latest."""

    def __init__(self, spec: EngineSpec, cost: CostModel, lengths: Floats) -> None:
        self._cost, self._lengths, self.meter = cost, lengths, Meter()
        self._open: dict[int, list[Completion | None]] = {}
        self._running: list[_Response] = []
        self._waiting: list[_Response] = []
        self._version, self._free_at, self._most = 0, 0.0, spec.max_sequences
        self._devices = spec.tensor_parallel

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._open[request.key] = [None] * len(request.seeds)
            self._waiting += [self._response(request, sample) for sample in range(len(request.seeds))]

    def abort(self, keys: Sequence[int]) -> None:
        self._open = {key: value for key, value in self._open.items() if key not in keys}
        self._running, self._waiting = (
            [r for r in responses if r.request.key in self._open]
            for responses in (self._running, self._waiting)
        )

    def step(self) -> list[Finished]:
        seconds, running = self._cost.prefill_seconds(self._schedule()), self._running
        context = sum(len(r.request.prompt_ids) + r.generated for r in running)
        room = (self._cost.cache_tokens - _held(running)) // len(running)
        until_an_end = min(r.length - r.generated for r in running)
        passes = max(
            1, min(room, until_an_end, int(_STRETCH / self._cost.pass_seconds(len(running), context)))
        )
        self._take(
            seconds + passes * self._cost.pass_seconds(len(running), context + len(running) * passes / 2)
        )
        for response in running:
            response.version = response.version if response.generated else self._version
            response.generated += passes
        self.meter.tokens += passes * len(running)
        self.meter.response_passes += passes * len(running)
        self.meter.kv_peak = max(self.meter.kv_peak, _held(running) / self._cost.cache_tokens)
        self._running = [r for r in running if r.generated < r.length]
        return [group for r in running if r.generated == r.length for group in self._finish(r)]

    def score(self, prompt_ids: Ids, response_ids: Ids) -> Floats:
        return np.zeros(len(response_ids))

    def connect(self, *_: Any) -> None:
        pass

    def receive(self, version: int) -> list[list[int]]:
        time.sleep(self._cost.transfer_seconds())
        self._version = version
        return [[0]] * self._devices

    def sleep(self) -> None:
        time.sleep(self._cost.sleep_seconds("engine"))

    wake, close = sleep, connect

    def _response(self, request: Request, sample: int) -> _Response:
        """Half of the variance of its length is its group's."""
        shared, own = (
            np.random.default_rng(seed).normal() for seed in (request.seeds, request.seeds[sample])
        )
        quantile = ndtr((shared + own) / 2**0.5)
        return _Response(request, sample, round(self._lengths[int(quantile * len(self._lengths))]))

    def _schedule(self) -> int:
        """Makes room for one more pass. Returns the tokens that must be read first."""
        capacity, before = self._cost.cache_tokens, _held(self._running)
        if before + len(self._running) > capacity:
            while len(self._running) > 1 and _held(self._running) + len(self._running) > capacity:
                self._preempt()
            return 0
        while self._waiting and len(self._running) < self._most:
            with_next = [*self._running, self._waiting[0]]
            if self._running and _held(with_next) + len(with_next) > capacity:
                break
            self._running.append(self._waiting.pop(0))
        return _held(self._running) - before

    def _preempt(self) -> None:
        self._waiting.insert(0, self._running.pop())
        self.meter.recomputed_tokens += self._waiting[0].generated

    def _finish(self, response: _Response) -> list[Finished]:
        key, length = response.request.key, response.length
        stopped = length < response.request.sampling.max_new_tokens
        random = np.random.default_rng(response.request.seeds[response.sample])
        ids, entropies = random.integers(32, 90, length, dtype=np.int32), random.random(length, np.float32)
        versions = np.full(length, response.version, np.int32)
        ending: FinishReason = "stop" if stopped else "length"
        completion = Completion(
            ids, -entropies, entropies, ending, response.version, policy_versions=versions
        )
        self._open[key][response.sample] = completion
        return [(key, tuple(filter(None, self._open.pop(key))))] if all(self._open[key]) else []

    def _take(self, seconds: float) -> None:
        """The simulation's own work, and its waits for Python's lock, are not added on."""
        self._free_at = max(self._free_at, time.perf_counter() - _STRETCH) + seconds
        time.sleep(max(0.0, self._free_at - time.perf_counter()))


def _held(responses: Sequence[_Response]) -> int:
    """Tokens in the cache. Siblings share their prompt."""
    prompts = {r.request.key: len(r.request.prompt_ids) for r in responses}
    return sum(prompts.values()) + sum(r.generated for r in responses)


class SimulatedLearner:
    """Ranks wait for each other after every round, as they do in the gradient's reduction."""

    def __init__(self, cost: CostModel, ranks: threading.Barrier) -> None:
        self._cost, self._ranks = cost, ranks

    def accumulate(self, batches: Sequence[MicroBatch]) -> Sums:
        for batch in batches:
            self._round(self._cost.training_seconds(*_size(batch.row)) + self._cost.reduction_seconds())
        return Sums(
            tokens=sum(len(batch.advantages) for batch in batches),
            compared_tokens=sum(int(batch.comparable.sum()) for batch in batches),
        )

    def score(self, rows: Sequence[PackedRow], temperature: float, reference: bool) -> list[Floats]:
        time.sleep(sum(self._cost.scoring_seconds(*_size(row)) for row in rows))
        return [np.zeros(len(row.targets), np.float32) for row in rows]

    def apply(self, denominator: int, decay: float) -> tuple[float, float]:
        self._round(self._cost.update_seconds())
        return 1.0, 0.0

    def sleep(self) -> None:
        time.sleep(self._cost.sleep_seconds("learner"))

    def reduction_bandwidth(self) -> float:
        return float("inf")

    def layout(self) -> tuple[Any, ...]:
        return ((("weight", (1,)),),)

    def send(self) -> list[int]:
        return [0]

    def peak_flops(self) -> float:
        return 1.0  # so the run's `mfu` means nothing

    def peak_memory(self) -> int:
        return 0

    def connect(self, *_: Any) -> None:
        pass

    wake, export = sleep, connect

    def _round(self, seconds: float) -> None:
        time.sleep(seconds)
        self._ranks.wait()


def _size(row: PackedRow) -> tuple[int, int]:
    """Its tokens, and its pairs of a query and a key."""
    return len(row.input_ids), int(row.positions.sum(dtype=np.int64)) + len(row.positions)


class ThreadWorker(Worker[Any]):
    def __init__(self, role: Role, cluster: "SimulatedCluster") -> None:
        self.role, self._cluster, self.host = role, cluster, WorkerHost(role)
        self._threads = ThreadPoolExecutor(2 if role.kind == "engine" else 1)  # as a Ray actor has

    def send(self, method: str, *args: Any) -> Future[Any]:
        if method == "start":
            return self._threads.submit(self._start, *args)
        return self._threads.submit(self.host.run, method, *args)

    def kill(self) -> None:
        raise AssertionError("a simulated worker is never lost")

    def _start(self, spec: Any) -> None:
        cluster = self._cluster
        if self.role.kind == "engine":
            engine = SimulatedEngine(spec, cluster.cost, cluster.lengths)
            self.host.target = cluster.runners[self.role.index] = EngineRunner(spec, lambda _: engine)
        else:
            self.host.target = SimulatedLearner(cluster.cost, cluster.ranks)


class SimulatedCluster:
    in_process = False

    def __init__(self, cost: CostModel, lengths: Floats, learners: int) -> None:
        self.cost, self.lengths, self.ranks = cost, lengths, threading.Barrier(learners)
        self.runners: dict[int, EngineRunner] = {}

    def worker(self, role: Role) -> ThreadWorker:
        return ThreadWorker(role, self)

    def store(self) -> str:
        return ""

    def close(self) -> None:
        for runner in self.runners.values():
            runner.close()
