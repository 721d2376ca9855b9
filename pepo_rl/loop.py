"""The step loop."""

from pepo_rl.config import Config
from pepo_rl.protocols import Pools
from pepo_rl.runs.supervisor import Supervisor
from pepo_rl.step.drift import step_mismatch
from pepo_rl.step.stages import Stages


def train(config: Config, pools: Pools, stages: Stages, run: Supervisor) -> None:
    timer = stages.timer
    with run.saving_if_interrupted():
        run.evaluate_if_due()
        for step in range(run.steps_done + 1, config.run.steps + 1):
            timer.start_step()
            updates = stages.updates(step)
            # Groups arrive as they are generated and graded, so training overlaps generation.
            for groups in run.interruptible(stages.sampler.groups(step), until=updates.begun):
                with timer.span("sync"):
                    pools.learners_turn()
                with timer.span("credit"):
                    credited = stages.assign_credit(groups)
                updates.feed(credited)
            trained = updates.result()
            with timer.span("sync"):
                pools.sync(version=step)
            with timer.span("probe"):
                mismatch = step_mismatch(trained.sums, trained.rollouts, pools, config, step)
            run.end_step(trained, mismatch, pools.usage(), timer.end_step())
            run.evaluate_if_due()
    run.finish()
