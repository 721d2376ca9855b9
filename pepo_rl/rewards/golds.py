"""Finds the problems that a reward could never score, without running it."""

from pepo_rl.records import Problem


def unreadable_gold(problem: Problem, reward: str) -> str | None:
    """Why `reward` (math, code or a custom function) cannot use this problem's answer or tests."""
    if reward == "math" and not (problem.answer or "").strip():
        return "it has no answer"
    return None
