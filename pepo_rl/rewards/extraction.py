"""Finds what a response offers as its final answer."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s$]+")
_DRESS = re.compile(r"\\(?:text\w*|mbox|q?quad)|\\[()\[\],;:! ]|[${}*~]")
_NAME = r"(?:\\?\w{1,8} ?= ?)?"
_JOINS = re.compile(rf"(?:[,;/&] ?)?(?:and ?)?{_NAME}")
_HEDGES = re.compile(r"(?:[^.!?]{0,20}|[.!?] ?)\b(?:or|alternatively)\b[^.!?]{0,30}", re.IGNORECASE)
_CORRECTS = re.compile(
    r"\b(?:rather|actually|wait|no|instead|equivalently|simpl\w+|approx\w*)\b", re.IGNORECASE
)
_NUMBER = (
    r"(?:(?<![\w)\]}])[-−]\$?)?"  # a minus sign, not a subtraction or a hyphen
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)(?:\\?%)?"
)
_OR_NUMBER = re.compile(
    rf"(?:[\s$,(]|\\[)\]])*or (?:maybe |perhaps |possibly )?(?:\$|\\\()?({_NUMBER})(?![\w\\^])"
)
_ANSWER_LINE = re.compile(r"(?:\banswer[*_]{0,2} ?:|^[ *]{0,4}A:(?=.*\Z))[*_\s]*(.*)", re.I | re.MULTILINE)
_HASHED = re.compile(r"#### *([-$]{0,2}[\d.][^\n#]{0,40})\Z")  # GSM8K's closing line
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL)
_BOLD = re.compile(r"(?<=\s)\*\*(?=\S)|(?<=\S)\*\*(?=[\s.]|$)")  # Markdown's, and not the power in 2**3
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")


def after_reasoning(response: str, opens_reasoning: bool) -> str | None:
    """The text after the reasoning, or None when the reasoning never ends."""
    _, closed, text = response.rpartition("</think>")
    return None if "<think>" in text or (opens_reasoning and not closed) else text


def final_answers(text: str, last_number: bool = False) -> list[str]:
    """The last box, else what is marked as the answer. There are several where they are offered together."""
    if _BOX.search(text):
        offered = last_boxes(text)
        other = _OR_NUMBER.match(text, boxes(text)[-1][1])
        return [*offered, other[1]] if offered and other else offered
    tagged = _TAGGED.findall(text)
    if len(set(map(str.strip, tagged))) > 1:
        return [answer.strip() for answer in tagged]
    text = re.sub(r"</?answer>", "\n", text).strip()
    lines = _ANSWER_LINE.findall(text) or _HASHED.findall(text) or [answer.strip() for answer in tagged]
    line = _BOLD.sub("", lines[-1]).strip(" \t\r*_") if lines else ""
    if last_number and (not line or (_WORD.search(line) and re.search(r"\d", line))):
        return re.findall(_NUMBER, text)[-1:]
    return [line] if line else []


def last_program(text: str) -> str | None:
    """What stands between the last two lines with three backticks, as in LiveCodeBench."""
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if "```" in line]
    return "\n".join(lines[fences[-2] + 1 : fences[-1]]) if len(fences) > 1 else None


def boxes(text: str) -> list[tuple[int, int, str | None]]:
    """The start, end and content of each outermost box. One that never closes has no content."""
    found: list[tuple[int, int, str | None]] = []
    at = 0
    while box := _BOX.search(text, at):
        content: str | None = None
        at = box.end()
        if text.startswith("{", at):
            if (end := _closing_brace(text, at)) is None:
                return [*found, (box.start(), len(text), None)]
            content, at = text[at + 1 : end], end + 1
        elif word := _UNBRACED.match(text, at):
            content, at = word[0], word.end()
        found.append((box.start(), at, content))
    return found


def last_boxes(text: str) -> list[str]:
    """The content of the last box, after that of any box that is listed with it."""
    if not (found := boxes(text)):
        return []
    *earlier, (start, _, content) = found
    if not content or not content.strip():
        return []
    offered = [content]
    for earlier_start, earlier_end, content in reversed(earlier):
        if not content or not _offered_together(text[earlier_end:start]):
            break
        offered.append(content)
        start = earlier_start
    return offered[::-1]


def _closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _offered_together(gap: str) -> bool:
    """Whether the text between two boxes lists them, as against moving on from the first."""
    words = " ".join(_DRESS.sub(" ", gap).split())
    if _JOINS.fullmatch(words):
        return bool(words) or "\n" not in gap
    return bool(_HEDGES.fullmatch(words)) and not _CORRECTS.search(words)
