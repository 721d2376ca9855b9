"""Draws each step's prompts, keeps the engines as far ahead as allowed, hands groups on as they finish."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace

from pepo_rl.algorithm.success import by_runs_rule
from pepo_rl.config.schema import Config
from pepo_rl.records import Group, Order, Prompt, Rollout, Sampling
from pepo_rl.rewards.health import FailureWatch, check_parts_scored, silent_parts
from pepo_rl.rollout.generation import Generator
from pepo_rl.seeds import derive_seed
from pepo_rl.system.timer import StepTimer

Draw = Callable[[int, int, int], list[Prompt]]  # (step, count, refill round)
Pending = dict[Future[tuple[Rollout, ...]], Order]

_SILENT_PROBLEMS = 256  # fewer in a row may all belong to other parts' tasks


def training_sampling(config: Config) -> Sampling:
    rollout = config.rollout
    return Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k)


def streams(config: Config, shared: bool, credit_needs_batch: bool) -> bool:
    """Whether the learners begin on finished groups while the engines generate the rest."""
    needs_batch = credit_needs_batch or config.advantage.name == "tracker" or config.loss.anchor == "learner"
    return config.run.stream and not (shared or needs_batch or config.run.deterministic)


def update_of(group: int, config: Config) -> int:
    """The update that trains on this group. Prompts are shuffled, so consecutive groups are unbiased."""
    return group * config.learner.updates_per_step // config.rollout.prompts_per_step + 1


class Sampler:
    def __init__(
        self, config: Config, draw: Draw, generator: Generator, timer: StepTimer, *, stream: bool
    ) -> None:
        self._config, self._draw, self._generator, self._timer = config, draw, generator, timer
        self._stream = stream and not config.rollout.refill_rounds
        self._watch = FailureWatch(config.reward, counts_missing=config.behaviour.counts_missing_scores)
        self._silent: Counter[str] = Counter()  # by part, the problems since it last gave a score
        self._started: dict[int, Pending] = {}

    def groups(self, step: int) -> Iterator[list[Group]]:
        """The step's groups: whatever has finished since the last batch, or all at once when not streaming.

        The engines hold version step − 1, so starting no step beyond step + max_staleness is what bounds
        staleness. Nothing is dropped for being late, which would favour short responses.
        """
        run, count = self._config.run, self._config.rollout.prompts_per_step
        for ahead in range(step, min(step + run.max_staleness, run.steps) + 1):
            if ahead not in self._started:
                self._started[ahead] = self._start(ahead, range(count), self._draw(ahead, count, 0), 0)
        pending = self._started.pop(step)
        assert len(pending) == count, "every update must get all of its groups"
        arrived: list[Group] = []
        for groups in self._arrivals(pending) if self._stream else [self._refilled(step, self._all(pending))]:
            arrived += groups
            if len(arrived) == count:  # before they are trained on, so that the last step can still be saved
                self._check([g.rollouts for kept in arrived for g in (kept, *kept.replaced)])
            yield groups

    def _check(self, groups: Sequence[Sequence[Rollout]]) -> None:
        self._watch.observe(groups)
        silent = silent_parts([rollout for group in groups for rollout in group])
        self._silent = Counter({part: self._silent[part] + len(groups) for part in silent})
        if self._config.behaviour.counts_missing_scores:
            dead = [part for part, problems in self._silent.items() if problems >= _SILENT_PROBLEMS]
            check_parts_scored(self._config.reward, dead, f"to the last {_SILENT_PROBLEMS} problems")

    def _start(self, step: int, places: Sequence[int], prompts: Sequence[Prompt], refill: int) -> Pending:
        config = self._config
        orders = [
            Order(
                prompt,
                place,
                tuple(
                    derive_seed(config.seed, "train", step, refill, place, prompt.index, sample)
                    for sample in range(config.rollout.group_size)
                ),
                training_sampling(config),
                config.loss.length_buffer,
            )
            for place, prompt in zip(places, prompts, strict=False)
        ]
        pending = dict(zip(self._generator.start(orders), orders, strict=True))
        for future, order in pending.items():
            future.add_done_callback(self._timer.begin(f"step {step} group {order.group}"))
        return pending

    def _arrivals(self, pending: Pending) -> Iterator[list[Group]]:
        while pending:
            with self._timer.span("rollout"):
                done, _ = wait(pending, return_when=FIRST_COMPLETED)
            groups = [self._group(pending.pop(future), future.result()) for future in done]
            yield sorted(groups, key=lambda group: group.index)

    def _all(self, pending: Pending) -> list[Group]:
        return sorted((g for groups in self._arrivals(pending) for g in groups), key=lambda g: g.index)

    def _group(self, order: Order, rollouts: tuple[Rollout, ...]) -> Group:
        rollouts = by_runs_rule(rollouts, self._config)
        return Group(order.prompt, order.group, update_of(order.group, self._config), rollouts)

    def _refilled(self, step: int, groups: list[Group]) -> list[Group]:
        """DAPO's dynamic sampling. A group whose scores are still equal after the last round is kept."""
        seen = {group.prompt.index for group in groups}
        for refill in range(1, self._config.rollout.refill_rounds + 1):
            flat = [
                g.index for g in groups if len({r.score for r in g.rollouts if r.status != "unscored"}) < 2
            ]
            if not flat:
                break
            drawn = self._draw(step, len(groups), refill)
            prompts = sorted(drawn, key=lambda prompt: prompt.index in seen)[: len(flat)]
            seen.update(prompt.index for prompt in prompts)
            for group in self._all(self._start(step, flat, prompts, refill)):
                flat_one = groups[group.index]
                groups[group.index] = replace(group, replaced=(*flat_one.replaced, flat_one))
        return groups
