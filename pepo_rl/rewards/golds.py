"""Finds the problems that a reward could never score, without running it: cheap enough for every row."""

import re

from pepo_rl.records import Problem
from pepo_rl.rewards.extraction import last_boxes
from pepo_rl.rewards.suites import suite_fault

LONGEST_ANSWER = 1000  # characters

_PLAIN_NUMBER = re.compile(r"-?\d{1,100}(?:\.\d{1,100})?")
# What \boxed, \frac, \text, \right and \angle become when JSON or Python reads their backslash.
_LOST_BACKSLASH = re.compile(r"[\x00-\x08\x0b\x0c]|\t(?:ext|imes|heta|an|frac)|\r(?:ight|ho)")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL)!|NAME\?)|nan|NaN")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,} ")
_MOST_WORDS = 12


def unreadable_gold(problem: Problem, reward: str) -> str | None:
    """Why `reward` (math, code or a custom function) cannot use this problem's answer or tests."""
    if reward == "code":
        return suite_fault(problem.columns)
    if reward != "math" or _PLAIN_NUMBER.fullmatch(problem.answer or ""):
        return None
    if _LOST_BACKSLASH.search(problem.answer or ""):
        return "its answer holds a control character; in JSON, a backslash is written twice"
    gold = ", ".join(math_golds(problem))
    if not gold.strip("$ "):
        return "it has no answer"
    if len(gold) > LONGEST_ANSWER:
        return f"its answer is longer than {LONGEST_ANSWER:,} characters"
    if _SPREADSHEET_ERROR.fullmatch(gold):
        return f"its answer is {gold}, which marks a missing value"
    if gold.count("{") - gold.count(r"\{") != gold.count("}") - gold.count(r"\}"):
        return "its answer has unbalanced braces"
    if len(_WORD.findall(gold)) > _MOST_WORDS:
        return "its answer is prose, with no box, that no response could match"
    return None


def math_golds(problem: Problem) -> list[str]:
    """A gold that is a worked solution counts by its last box, and by any that are listed with that."""
    gold = (problem.answer or "").strip()
    return last_boxes(gold) if r"\boxed" in gold else [gold]
