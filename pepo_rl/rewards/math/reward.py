"""The math reward: 1 when the final answer equals the gold, and is not copied from the question."""

from pepo_rl.config.reward import RewardConfig
from pepo_rl.records import Problem, Verdict
from pepo_rl.rewards.math.copying import copies
from pepo_rl.rewards.math.equivalence import equivalent
from pepo_rl.rewards.math.extraction import final_answers
from pepo_rl.rewards.math.golds import LONGEST_ANSWER, alternatives, math_golds, unreadable_gold


class MathReward:
    def __init__(self, config: RewardConfig) -> None:
        self._last_number = config.last_number
        equivalent(r"\sqrt{4}x", "x+x")  # SymPy imports much on first use, which no verdict should pay for

    def __call__(self, text: str, problem: Problem) -> Verdict:
        if fault := unreadable_gold(problem):
            return Verdict(0.0, "error", f"problem {problem.id}: {fault}")
        offered = final_answers(text, self._last_number)
        if not offered:
            return Verdict(0.0, "no_answer")
        answer = ", ".join(offered)
        if len(answer) > 2 * LONGEST_ANSWER:
            return Verdict(0.0, "ok", "the answer is too long to be right")
        question = problem.messages[-1]["content"] if problem.messages else ""
        right = any(_is_right(question, gold, offered) for gold in alternatives(problem.answer or ""))
        return Verdict(float(right), "ok", answer)


def _is_right(question: str, written: str, offered: list[str]) -> bool:
    *others, gold = math_golds(written)
    if not all(equivalent(gold, other) for other in others):  # a list, and not one value in two forms
        gold = ", ".join([*others, gold])

    def copied(reordered: bool) -> bool:
        return bool(question) and all(copies(question, gold, one, reordered=reordered) for one in offered)

    if copied(reordered=False):
        return False
    # Answers offered together are one value written in several ways, or else the members of a list.
    right = all(equivalent(gold, one) for one in offered)
    right = right or (len(offered) > 1 and equivalent(gold, ", ".join(dict.fromkeys(offered))))
    return right and not copied(reordered=True)
