"""One step's optimizer updates, fed with groups in whatever order they finish."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from pepo_rl.algorithm.loss import denominator
from pepo_rl.algorithm.schedule import decay
from pepo_rl.config.schema import Config
from pepo_rl.errors import RunError
from pepo_rl.protocols import Learners
from pepo_rl.records import CreditedGroup, MicroBatch, PackedRow, Sums, TrainedStep, Update
from pepo_rl.rollout.sampler import update_of
from pepo_rl.system.timer import StepTimer
from pepo_rl.training.batching import Anchors, in_loss, micro_batches, trained
from pepo_rl.training.mismatch import check_mismatch
from pepo_rl.training.scoring import rollout_logprobs

Flops = Callable[[PackedRow, int], float]  # (row, tokens that reach the head)


class Updates:
    def __init__(self, config: Config, learners: Learners, timer: StepTimer, flops: Flops, step: int) -> None:
        self._config, self._learners, self._timer, self._count_flops = config, learners, timer, flops
        self._step = step
        self._sizes = Counter(update_of(group, config) for group in range(config.rollout.prompts_per_step))
        self._arrived: dict[int, list[CreditedGroup]] = defaultdict(list)
        self._sent = 0  # of the current update's groups
        self._current = Sums()
        self._anchors: Anchors = {}
        self._done: list[Update] = []
        self._sums = Sums()
        self._flops = 0.0

    def result(self) -> TrainedStep:
        """Call it once every group has been fed."""
        groups = sorted((g for groups in self._arrived.values() for g in groups), key=lambda g: g.index)
        return TrainedStep(self._step, groups, self._done, self._sums, self._flops)

    def feed(self, groups: Sequence[CreditedGroup]) -> None:
        """Trains on all that it can. A later update's groups wait until the earlier updates are applied."""
        for group in groups:
            self._arrived[group.update].append(group)
        if self._config.loss.anchor == "learner":  # then these are all of the step's groups
            self._anchors = self._score([group for group in groups if group.update > 1])
        while (update := len(self._done) + 1) in self._sizes:
            members = self._arrived[update]
            whole = len(members) == self._sizes[update]
            if whole or self._fills_ranks(members[self._sent :]):
                self._accumulate(members[self._sent :])
                self._sent = len(members)
            if not whole:
                return
            self._done.append(self._apply(members))
            self._sent, self._current = 0, Sums()

    def begun(self) -> bool:
        return bool(self._done)

    @property
    def _moved(self) -> bool:
        return any(update.grad_norm is not None for update in self._done)

    def _fills_ranks(self, groups: Sequence[CreditedGroup]) -> bool:
        return sum(bool(trained(group, self._config.loss)) for group in groups) >= self._learners.ranks

    def _score(self, groups: Sequence[CreditedGroup]) -> Anchors:
        members = [[rollout for rollout, _ in trained(group, self._config.loss)] for group in groups]
        with self._timer.span("score"):
            return rollout_logprobs(self._learners, list(filter(None, members)), self._config)

    def _accumulate(self, groups: Sequence[CreditedGroup]) -> None:
        with self._timer.span("pack"):
            rounds = micro_batches(
                groups,
                self._config.loss,
                max_tokens=self._config.learner.max_tokens_per_micro_batch,
                ranks=self._learners.ranks,
                anchors=self._anchors if self._moved else None,
                version=None if self._moved else self._step - 1,
            )
            batches = [batch for batches in rounds for batch in batches if batch.row.members]
            self._flops += sum(self._count_flops(batch.row, _at_head(batch)) for batch in batches)
        if rounds:
            with self._timer.span("train"):
                self._current += self._learners.accumulate(rounds)

    def _apply(self, groups: Sequence[CreditedGroup]) -> Update:
        config, sums = self._config, self._current
        if not sums.tokens:  # Adam's momentum would move the weights even with no gradient
            return Update(0.0, None, None)
        if not math.isfinite(sums.loss):
            raise RunError(
                f"step {self._step}, update {len(self._done) + 1}: the loss is {sums.loss}, "
                "so it was not applied; a lower learner.lr may help"
            )
        if sums.compared_tokens:
            check_mismatch(sums.mismatch / sums.compared_tokens, sums.compared_tokens, config, self._step)
        self._sums += sums
        lengths = [len(r.response_ids) for group in groups for r in group.rollouts if in_loss(r, config.loss)]
        count = denominator(lengths, config.rollout.max_new_tokens, config.loss)
        with self._timer.span("apply"):
            grad_norm, lr = self._learners.apply(count, decay(self._step, len(self._done) + 1, config))
        return Update(sums.loss / count, grad_norm, lr)


def _at_head(batch: MicroBatch) -> int:
    """The tokens that meet the whole vocabulary."""
    mask = batch.row.mask
    return int((batch.selected & (mask.sizes == 0 if mask else True)).sum())
