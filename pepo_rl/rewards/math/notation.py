"""Reduces the ways of typesetting a math answer to one, and takes it apart. No algebra happens here."""

import re
import unicodedata
from collections.abc import Callable

from pepo_rl.rewards.math.extraction import boxes

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–—", "-"),
        **dict.fromkeys("€£¥", ""),
        **{"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "⁄": "/", "±": r"\pm ", "π": r"\pi "},
        **{"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in "},
        **{"∪": r"\cup ", "∅": r"\emptyset ", "°": r"^\circ ", "√": r"\sqrt "},
        **{"或": " or ", "。": "."},
    }
)
_END = r"(?![a-zA-Z])"  # of a command's name
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"\\\\", r"\\cr "),  # so that no later rule reads half of a row break as a command
    (r"(?<=\d)(?:,\\! *|\{,\}|\\[,; ])(?=\d{3}(?!\d))", ""),  # typeset thousands
    (rf"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf){_END}|\\[!()\[\]]|\\?\$", ""),
    (rf"\\[,;: ]|\\q?quad{_END}|~|\s+", " "),
    (r"\\(?:text)?color *\{\w+\}", ""),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (rf"\\(le|ge|ne)q(?:slant)?{_END}", r"\\\1"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (rf"\\lt{_END}", "<"),
    (rf"\\gt{_END}", ">"),
    (r"\\varnothing|\\\{ *\\\}", r"\\emptyset "),
    (r"\\(?:text(?:bf|it|rm|sf|tt|normal)|math(?:rm|it|sf)|mbox) *\{", r"\\text{"),
    (r"\\(?:mathbf|boldsymbol|bm|underline) *\{([^{}]*)\}", r"\1"),
    (r"\\text *\{ *\}", " "),
    (r"\\mu ?\\text\{ ?", r"\\text{ μ"),
    (r"(?<=\d) ?(?:\\text\{ ?([kMm]) ?\}|([kM]))? ?\\Omega$", r"\\text{ \1\2Ω}"),
    (rf"\\AA{_END}", "Å"),
    (
        r"(?<=[\d}]) \(((?:(?:[A-Z]-)?[^\W\d_]{3}|\^\\circ"
        r"|(?:[ckm]?m|[km]?g|m?[lL]|ft|in|lb|oz|hr)\b)[^()]*|%)\)$",
        r"\\text{ \1}",
    ),  # 9 (apples)
    (
        r"^\\?\{ ?[a-z](?: ?\\in ?\\mathbb\{R\})? ?(?:\||\\mid|:)((?=.*(?:[<>]|\\[lgn]e)).*?)\\?\}$",
        r"\1",
    ),  # {x | x > 1}
    (r"\\text\{([eid])\}", r" \1"),  # upright constants, not words
    (r"\^ *\{ *\\circ *\}|\^ *\\circ|\\(?:text)?degree", r"^\\circ "),
    (r"(?<=\d) *\^ *\{? *(?:\\text\{)?(?:st|nd|rd|th)\}+|(?<=\d)(?:st|nd|th)$", ""),
    (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|ln|log)\b", r"\\\1"),
    (r"(?<![\\a-zA-Z])(?i:infinity|inf)\b", r"\\infty "),
    (r"\\sqrt *\(([^()]*)\)|\\sqrt +(\d+)|\\sqrt(\w)", r"\\sqrt{\1\2\3}"),
    (r"\\frac *(\w)", r"\\frac{\1}"),
    (r"(\\frac *\{[^{}]*\}) *(\w)", r"\1{\2}"),
    (r"_ *(\d+|[a-zA-Z])", r"_{\1}"),
    (r"\{([1-9]\d{0,2}(?:,\d{3})+)\}", lambda number: number[0].replace(",", "")),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?i)(:\d\d ?(?:\\text\{ ?)?[ap])\.?m\.?", lambda time: f"{time[1].lower()}m"),
    (r"\\?%", "%"),
    (r" +", " "),
]
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_TEXT = re.compile(r"\\text *\{((?:[^{}]|\^\{[^{}]*\})*)\}")
_THOUSANDS = re.compile(r"(?:[^,=]*= ?)?[-+]?[1-9]\d{0,2}(?:,\d{3})+(?!\d)[^,]*")
_SPACED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?")
_BRACKET = re.compile(r"(?P<open>\\\{|\\langle|\\begin|[(\[{])|(?P<close>\\\}|\\rangle|\\end|[)\]}])")


def clean(text: str) -> str:
    """One spelling of `text`, with words still inside \\text{}."""
    for start, end, content in reversed(boxes(text)):
        text = text[:start] + (clean(content) if content else text[start:end]) + text[end:]
    if not text.isascii():
        text = _VULGAR.sub(r" \g<0>", _SUPERSCRIPT.sub(r"^{\g<0>}", text))
        text = unicodedata.normalize("NFKC", text.replace("ℝ", r"\mathbb{R}")).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = text.strip()
    brackets, inside = unbracket(text)
    if brackets == "{}" and inside and len(split(inside, "[,;]")) == 1:  # as in \boxed{{5}}; {1, 2} is a set
        text = inside
    return text if text.endswith("..") else text.removesuffix(".").strip()


def plain(text: str) -> str:
    """Without \\text{} round its words."""
    return " ".join(_TEXT.sub(r" \1 ", text).split())


def squeezed(text: str) -> str:
    """For comparing as text: only a space between two digits means anything."""
    return re.sub(r"(?<!\d) | (?!\d)", "", plain(text))


def without_thousands(text: str) -> str:
    """Reads 1,234 as one number; the comma of 1, 234 or of (1,234) separates."""
    if _SPACED_THOUSANDS.fullmatch(text):
        return text.replace(" ", "")
    return text.replace(",", "") if _THOUSANDS.fullmatch(text) else text


def split(text: str, separator: str) -> list[str]:
    """Splits at a pattern, outside all brackets."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"{_BRACKET.pattern}|{separator}", text):
        depth += bool(token["open"]) - bool(token["close"])
        if depth == 0 and not token["open"] and not token["close"]:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def unbracket(text: str) -> tuple[str, str]:
    """The brackets round the whole of `text`, such as `(]`, or none, and what they hold."""
    tokens, depth = list(_BRACKET.finditer(text)), 0
    for token in tokens:
        depth += 1 if token["open"] else -1
        if depth == 0:
            if tokens[0].start() == 0 and token.end() == len(text) and token[0] != r"\end":
                return tokens[0][0] + token[0], text[tokens[0].end() : token.start()].strip()
            break
    return "", text
