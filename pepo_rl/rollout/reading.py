"""What a run's reward, tools and environment mean for how its data is read."""

from pepo_rl.config.schema import Config
from pepo_rl.data.problems import Reading
from pepo_rl.rollout.environment import replaces_reward
from pepo_rl.rollout.tools import reads_problem, tool_schemas
from pepo_rl.user_code.function import UserFunction


def reading_of(config: Config) -> Reading:
    rollout = config.rollout
    return Reading(
        reward=rollout.environment if rollout.environment and replaces_reward(config) else config.reward.spec,
        last_number=config.reward.last_number,
        all_columns=reads_problem(rollout) or _a_rule_reads_problem(config),
        tools=tuple(schema["function"]["name"] for schema in tool_schemas(rollout)),
        screens_rows=config.behaviour.screens_rows,
        needs_reward=config.needs_reward,
        examples=config.supervised,
    )


def _a_rule_reads_problem(config: Config) -> bool:
    if config.data.selection_function:
        return True
    specs = {"advantage.function": config.advantage.function, "credit.function": config.credit.function}
    return any("problem" in UserFunction.load(spec, key).parameters for key, spec in specs.items() if spec)
