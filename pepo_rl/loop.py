"""The step loop."""

from pepo_rl.config import Config
from pepo_rl.errors import Stopped
from pepo_rl.evaluation.evaluator import Evaluator
from pepo_rl.protocols import Pools
from pepo_rl.runs.checkpointer import Checkpointer
from pepo_rl.runs.clock import Clock
from pepo_rl.runs.recorder import Recorder
from pepo_rl.runs.stop import Stop
from pepo_rl.step.creditor import Creditor
from pepo_rl.step.drift import step_mismatch
from pepo_rl.step.sampler import Sampler
from pepo_rl.step.updates import Flops, Updates


def train(
    config: Config,
    *,
    done: int,
    pools: Pools,
    sampler: Sampler,
    credit: Creditor,
    evaluator: Evaluator,
    recorder: Recorder,
    checkpointer: Checkpointer,
    clock: Clock,
    flops: Flops,
    stop: Stop,
) -> None:
    updates: Updates | None
    try:
        while True:
            updates = None
            with stop.at_once():
                evaluations = evaluator.if_due(done)
                pools.usage()  # what came before the step is not counted in it
            recorder.scores(done, evaluations)
            if evaluations:
                checkpointer.if_best(done)
            if done == config.run.steps:
                return
            step = done + 1
            clock.start_step()
            updates = Updates(config, pools.learners, clock, flops, step)
            # A step can be given up until its first update, as the learners still hold the last one's state.
            for groups in stop.between(sampler.groups(step), unless=updates.begun):
                with clock.span("sync"):
                    pools.learners_turn()
                with clock.span("credit"):
                    credited = credit(groups)
                updates.feed(credited)
            with clock.span("sync"):
                pools.sync(version=step)
            with clock.span("probe"):
                rollouts = [rollout for group in updates.groups for rollout in group.rollouts]
                mismatch = step_mismatch(updates.sums, rollouts, pools, config, step)
            recorder.step(step, updates, mismatch, pools.usage(), clock.end_step())
            checkpointer.if_due(done := step)
    except Stopped:
        sampler.close()
        pools.engines.abandon()
        checkpointer.save(done)
        raise
    except Exception as failure:
        sampler.close()
        if not (updates and updates.begun()):
            checkpointer.rescue(done, failure)
        raise
