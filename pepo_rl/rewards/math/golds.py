"""Finds the answers that no response could match, without grading one: cheap enough for every row."""

import ast
import contextlib
import re

from pepo_rl.records import Problem
from pepo_rl.rewards.code.suites import holds_tests
from pepo_rl.rewards.math.choices import split_choice
from pepo_rl.rewards.math.extraction import last_boxes
from pepo_rl.rewards.math.notation import clean, plain, split, squeezed, without_thousands
from pepo_rl.rewards.math.numerals import read_number
from pepo_rl.rewards.math.units import split_unit

LONGEST_ANSWER = 1000  # characters

_PLAIN_NUMBER = re.compile(r"-?\d{1,100}(?:\.\d{1,100})?")
# What \boxed, \frac, \text, \right and \angle become when JSON or Python reads their backslash.
_LOST_BACKSLASH = re.compile(r"[\x00-\x08\x0b\x0c]|\t(?:ext|imes|heta|an|frac)|\r(?:ight|ho)")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL)!|NAME\?)|nan|NaN")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,} ")
_SENTENCE = re.compile(r"(?<![\\a-zA-Z])(?<!begin\{)(?<!end\{)(?=[a-z]{0,9}[aeiou])[A-Za-z][a-z]{2,}\b")
_MOST_WORDS = 12


def unreadable_gold(problem: Problem) -> str | None:
    """Why the math reward cannot use this problem's answer."""
    if _PLAIN_NUMBER.fullmatch(problem.answer or ""):
        return None
    if _LOST_BACKSLASH.search(problem.answer or ""):
        return "its answer holds a control character; in JSON, a backslash is written twice"
    if holds_tests(problem.answer or ""):
        return "its answer holds the tests of a program; those need reward=code"
    if re.match(r"""\{\s*["']\w+["']\s*:""", problem.answer or ""):
        return "its answer is a JSON object, which needs a custom reward"
    gold = ", ".join(math_golds(problem.answer or ""))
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


def is_number(answer: str) -> bool:
    """Whether the last number of a response could equal it. A unit or a percent sign may go with it."""

    def numeric(written: str) -> bool:
        value = without_thousands(clean(", ".join(math_golds(written)))).rpartition("=")[2]
        return read_number(squeezed(split_unit(value)[0])) is not None

    return bool(_PLAIN_NUMBER.fullmatch(answer)) or any(map(numeric, alternatives(answer)))


def only_matches_as_text(answer: str) -> bool:
    """Whether words stand among its numbers that are no unit, as in "about 5" or "3 r 2 left over"."""
    if not _SENTENCE.search(answer) or split_choice(gold := clean(", ".join(math_golds(answer))))[0]:
        return False
    values = (plain(split_unit(clean(part))[0]) for part in split(gold, r"[,;]|\b(?:and|or)\b"))
    return any(re.search(r"\d", value) and _SENTENCE.search(value) for value in values)


def alternatives(answer: str) -> list[str]:
    """Skywork and DeepScaleR list the accepted answers, as in ["0.5", "1/2"]. But [1, 2] is an interval."""
    if re.match(r"""\s*\[\s*["']""", answer):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            # Some sets double LaTeX's backslashes, as JSON asks, and some do not.
            listed = ast.literal_eval(
                re.sub(r"""(\\\\|\\["']|\\u[\da-f]{4})|\\""", lambda m: m[1] or r"\\", answer.strip())
            )
            if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
                return listed
    return [answer]


def math_golds(answer: str) -> list[str]:
    """A gold that is a worked solution counts by its last box, and by any that are listed with that."""
    if r"\boxed" in answer:
        return last_boxes(answer)
    return [answer.rpartition("<answer>")[2].partition("</answer>")[0].strip()]


def lists_different_numbers(answer: str) -> bool:
    """As ["4", "5"], which may be two roots, and not two forms of one answer."""
    listed = alternatives(answer)
    return len(listed) > 1 and len({float(each) for each in listed if _PLAIN_NUMBER.fullmatch(each)}) > 1
