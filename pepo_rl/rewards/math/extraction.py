"""Finds what a response offers as its final answer."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s$]+")
_DRESS = re.compile(r"\\(?:text\w*|mbox|q?quad)|\\[()\[\],;:! ]|[${}*~]")
_NAME = r"(?:\\?\w{1,8} ?\w? ?= ?)?"
_BULLET = re.compile(r"(?<=\n)[ \t*]*(?:[-+•]|\(?\w\)|\d\d?\.)\**(?= )")
_JOINS = re.compile(rf"(?:[.,;/&] ?)?(?:and ?)?{_NAME}")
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
# A number that is only a part of an answer: of a root, a power, a tuple, a ratio or a product.
_BEFORE_A_PART = re.compile(
    r"(?:[\^_{√∛]|sqrt ?\(?|\^ ?\(|\d:|[/*]\*?\(?(?<![ *]\*)(?<!\*\*)|[(\[][^()\[\]a-z]*, ?)\Z"
)
_AFTER_A_PART = re.compile(r" ?(?:\\(?:pi|sqrt)|[π√]|\^(?!\{?\\circ))|[a-z](?![a-z])(?<![mgslh])|[²³]|:\d")
_SQUARE_UNIT = re.compile(r"(?:(?<=\b[ckm]m)|(?<=\bft)|(?<=\bin)|(?<=\bm)|(?<=units))\}?\^\{?[23]\}?")
_MARKER = re.compile(
    r"\banswer(?: is)?[*_]{0,2} ?:|\banswer is\b|答案[是为:：]+|^[ *]{0,4}A:(?=.*\Z)", re.I | re.M
)
# After a box, "check the answer: ..." and "the answer is correct" offer nothing new.
_NEW_MARKER = re.compile(
    r"(?:^|[.,!] |\b(?:final|correct) )\W*(?:the |my )?answer\W{0,3}:"
    r"|\banswer is(?=:|\W{0,4}\d| \\|\W+(?-i:[A-J])\b(?! \w))|<answer>|^####",
    re.I | re.M,
)
_DISPLAYED = re.compile(r"\\\[(.*?)\\\]|\$\$(.*?)\$\$", re.DOTALL)
_CLOSING_WORDS = re.compile(
    r"(?:(?<=[\d$)}*])|(?<=^[A-J](?=\. I )))\. +(?!Or\b|Maybe|Perhaps|No\b)[A-Z]\D*\Z"
)
_HASHED = re.compile(r"#### *([^\n#]{1,80})((?:\n[^\d#]*)?)\Z")  # GSM8K's closing line
_GOES_ON = re.compile(r"\b(?:part|step|next|wait|wrong|not)\b", re.IGNORECASE)
_BEFORE_A_BOX = re.compile(
    r"(?:(?:(?<=[$=(\[])|(?<=\bis)) ?[-−] ?|(?<![\w-])[-−]|\\pm ?"
    r"|\\sqrt\{|\\[dt]?frac\{(?:[^{}]*\}\{)?|(?<![\w.])\d+)\Z"
)
_AFTER_A_BOX = re.compile(
    r"(?:\\[,;! ]| )*(?:\\(?:sqrt|times|cdot|div|pi|pm|[dt]?frac)(?![a-z])|[×π√]"
    r"|\^(?!\{?\\(?:circ|text))|[-+/*] ?[\d\\](?!\)))"
    r"(?:(?!\\[)\]]|\\text|\\end|[.,] | [a-zA-Z]{2})[^$\n])*"
)
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL)
_BOLD = re.compile(r"(?<=\s)\*\*(?=\S)|(?<=\S)\*\*(?=[\s.]|$)")  # Markdown's, and not the power in 2**3
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")


def final_answers(text: str, last_number: bool = False) -> list[str]:
    """The last box or marked answer. There are several where they are offered together."""
    if not (found := boxes(text)):
        marked = _marked(text)
        if last_number and (not marked or (_WORD.search(marked[-1]) and re.search(r"\d", marked[-1]))):
            return _last_number(text)
        return marked
    if not (offered := last_boxes(text)):
        return []
    start, end, _ = found[-1]
    marker = _NEW_MARKER.search(text, end)
    if marker and (later := _marked(text[marker.start() :])) and not _retells(later[-1], offered):
        return later
    other = _OR_NUMBER.match(text, end)
    whole = _with_surroundings(text, start, end, offered[-1])
    return [*offered[:-1], whole, *([other[1]] if other else [])]


def _marked(text: str) -> list[str]:
    """What follows the last "Answer:" or "####", or stands in answer tags."""
    tagged = [answer.strip() for answer in _TAGGED.findall(text)]
    if len(set(tagged)) > 1:
        return tagged
    if tagged:
        text = text[text.rfind("<answer>") :]
    text = re.sub(r"</?answer>", "\n", text).strip()
    markers = [marker.end() for marker in _MARKER.finditer(text)]
    hashed = _HASHED.search(text, markers[-1] if markers else 0)
    if hashed and not (_GOES_ON.search(hashed[2]) or (_WORD.search(hashed[1]) and hashed[2].strip())):
        line = hashed[1]
    elif markers:
        rest = text[markers[-1] :].lstrip("*_ \t\r\n")
        shown = _DISPLAYED.match(rest)
        line = shown[0] if shown else rest.partition("\n")[0]
    else:
        line = tagged[-1] if tagged else ""
    line = _BOLD.sub("", _CLOSING_WORDS.sub("", line)).strip(" \t\r*_")
    return [line] if line else []


def _retells(line: str, boxed: list[str]) -> bool:
    """Whether a marked line after a box only says in words what the box holds."""
    if not _WORD.search(line):
        return False
    if re.search(r"\d", line):
        return (
            set(re.findall(r"\d+", " ".join(boxed))) <= set(re.findall(r"\d+", line)) and " or " not in line
        )
    return len(line.split()) > 3 or bool(re.search(r"\d", boxed[-1]))


def _with_surroundings(text: str, start: int, end: int, content: str) -> str:
    """A box with a sign, a root or a factor that stands outside it."""
    before = _BEFORE_A_BOX.search(text, max(start - 40, 0), start)
    opening = before[0] if before else ""
    closing = re.compile(r"\}(?:\{[^{}]*\})?" if opening.endswith("{") else "").match(text, end)
    after = _AFTER_A_BOX.match(text, closing.end() if closing else end)
    rest = (closing[0] if closing else "") + (after[0] if after else "")
    if not (opening or rest) or "=" in rest:  # as in □ + 3 = 7, where the box is the blank
        return content
    return f"{opening}({content}){rest}"


def _last_number(text: str) -> list[str]:
    text = _SQUARE_UNIT.sub("", text)
    if not (numbers := list(re.finditer(_NUMBER, text))):
        return []
    start, end = numbers[-1].span()
    is_part = _BEFORE_A_PART.search(text, max(start - 40, 0), start) or _AFTER_A_PART.match(text, end)
    return [] if is_part else [numbers[-1][0]]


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
    words = " ".join(_DRESS.sub(" ", _BULLET.sub("", gap)).split())
    if _JOINS.fullmatch(words):
        return True
    return bool(_HEDGES.fullmatch(words)) and not _CORRECTS.search(words)
