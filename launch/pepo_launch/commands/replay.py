"""`pepo replay`: another credit rule on a step's saved rollouts, with no model and no Ray."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from pepo_launch.output.columns import aligned
from pepo_launch.settings.compose import overridden, saved_config
from pepo_launch.settings.overrides import given
from pepo_launch.settings.yaml_file import run_settings
from pepo_rl.algorithm.advantage import with_teacher
from pepo_rl.config.schema import Config
from pepo_rl.errors import UserError
from pepo_rl.reports.analyses.replay import changed_since, compare, step_to_replay
from pepo_rl.reports.analyses.saved import read_checked
from pepo_rl.runs.folder import RunFolder

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pepo replay",
        description="Applies a credit rule to a step's saved rollouts and advantages, and shows how its "
        "token advantages differ from those that were trained on. Nothing is written.",
    )
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", default=[], help="method, credit or credit.*"
    )
    parser.add_argument("--step", type=int, metavar="N", help="the step to replay (default: the last saved)")
    arguments = parser.parse_intermixed_args(argv)
    folder = RunFolder(Path(arguments.run).expanduser())
    step = step_to_replay(folder, arguments.step)
    latest = saved_config(run_settings(folder))
    config = _changed(latest, arguments.settings)
    saved = read_checked(folder.rollouts_file(step))
    then = changed_since(folder, step)
    for key, value in then.items():
        log.warning("%s was %s at step %d; the replay starts from the run's later value", key, value, step)

    from pepo_rl.algorithm.rules import CreditRule  # loads torch, which a mistake should not wait for

    if (rule := CreditRule(config.credit)).needs_reference:
        raise UserError(f"{config.credit.function} needs reference_logprobs, and replay loads no model")
    if "problem" in rule.needs:
        raise UserError(f"{config.credit.function} needs the problem, and replay reads no data")
    if "teacher_logprobs" in rule.needs and saved[0].rollout.teacher_logprobs is None:
        raise UserError(f"{config.credit.function} needs teacher_logprobs, and the run had no teacher")
    rollouts, weight = [row.rollout for row in saved], then.get("teacher.weight", config.teacher.weight)
    credit = rule(rollouts, [row.advantage for row in saved])
    credit = [with_teacher(own, rollout, weight) for own, rollout in zip(credit, rollouts, strict=True)]
    ran = then.get("credit.function", latest.credit.function) or then.get("credit.name", latest.credit.name)
    replayed = config.credit.function or config.credit.name
    print(f"Step {step}, {len(saved):,} rollouts. Ran: {ran}. Replayed: {replayed}.")
    print("", "\n\n".join(map(aligned, compare(saved, credit))), sep="\n")
    return 0


def _changed(ran: Config, words: Sequence[str]) -> Config:
    config = overridden(ran, [word for word in words if "recipe" not in given([word])])
    for key in given(words):
        if key.partition(".")[0] not in ("method", "credit"):
            raise UserError(f"{key} would change nothing: replay takes only method, credit and credit.*")
    if len({(own.advantage.name == "tracker", own.needs_reward) for own in (config, ran)}) > 1:
        raise UserError(
            f"method={config.method} has another advantage than the run's ({ran.advantage.name}), and replay "
            f"keeps the saved advantages; for its rule alone, write credit={config.credit.name}"
        )
    return config
