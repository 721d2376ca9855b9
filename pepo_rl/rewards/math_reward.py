"""The math reward: 1 when the final answer equals the gold."""

from math_verify import parse, verify

from pepo_rl.records import Problem, Verdict
from pepo_rl.rewards.extraction import final_answers
from pepo_rl.rewards.settings import RewardConfig


class MathReward:
    def __init__(self, config: RewardConfig) -> None:
        self._last_number = config.last_number

    def __call__(self, text: str, problem: Problem) -> Verdict:
        offered = final_answers(text, self._last_number)
        if not offered:
            return Verdict(0.0, "no_answer")
        answer = ", ".join(offered)
        return Verdict(float(verify(parse(f"${problem.answer}$"), parse(f"${answer}$"))), "ok", answer)
