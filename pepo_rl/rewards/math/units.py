"""Tells a quantity's unit from words that change its value. Units are compared, and never converted."""

import re
from typing import NamedTuple

from pepo_rl.rewards.math.notation import plain

_SPELLINGS = """
    mm millimeter millimetre 毫米; cm centimeter centimetre 厘米
    m meter metre 米; km kilometer kilometre 千米 公里
    in inch inches; ft foot feet; yd yard; mi mile; mph; kph
    mg milligram; g gram 克; kg kilogram 千克 公斤; lb pound; oz ounce; ton 吨
    ml milliliter millilitre 毫升; l liter litre 升; gal gallon; cup
    s sec second 秒; min minute 分钟; h hr hour 小时; day 天; week; month; yr year
    deg degree 度; rad radian; dollar usd; cent; euro; percent pct; am; pm
    sq square 平方; cu cubic 立方; per 每
"""
_UNITS = {word: names.split()[0] for names in re.split("[;\n]", _SPELLINGS) for word in names.split()}
_SI = {"newton": "N", "joule": "J", "watt": "W", "kelvin": "K", "volt": "V", "amp": "A", "ampere": "A"}
_SI |= {"ohm": "Ω", "hertz": "Hz", "pascal": "Pa", "coulomb": "C", "farad": "F", "tesla": "T", "henry": "H"}
_SI |= {"mole": "mol", "molar": "M", "electronvolt": "eV", "calorie": "cal", "angstrom": "Å"}
_SI |= {"meter": "m", "metre": "m", "second": "s", "gram": "g"}
_PREFIXES = {"": "", "giga": "G", "mega": "M", "kilo": "k", "milli": "m", "micro": "μ", "nano": "n"}
_SI = {long + name: short + symbol for long, short in _PREFIXES.items() for name, symbol in _SI.items()}
_SYMBOLS = set(_SI.values())  # their case matters: mW is not MW
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALES |= {"千": 3, "万": 4, "百万": 6, "千万": 7, "亿": 8}
# After a number these hedge it, deny it or compute with it.
_NOT_UNITS = re.compile(
    r"or|and|not?|nor|never|is|isn|maybe|perhaps|possibly|least|most|than|above|below|over|if|unless|except"
    r"|wrong|incorrect|false|plus|minus|divided|squared|cubed|factorial|root|power|pi|mod|modulo|base|dozen"
    r"|half|halve|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth|millionth)"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|negative|repeating|hundred|thousand|\w+illion"
    r"|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|alpha|beta|gamma|delta|theta|lambda|sigma|omega"
    r"|.*(?:以[上下内外]|左右|分之|次方|[多少不半的加减乘除一二三四五六七八九十百千万亿]).*"
)
_POWER = r" ?\^\{?-?[1-4]\}?"
# ++ keeps a long word whole: trying every way to cut it in six would take minutes.
_TAIL = re.compile(
    rf"(?<![^\W\d]|[\\^])(?:[^\W\d_]++(?:{_POWER}|\.)?(?:[ /()]|\\cdot |(?<=\w)[-'](?=[^\W\d]))*){{1,6}}$"
)
_WORD = re.compile(r"平方|立方|每|^(?:[百千]?万|亿)|(?:(?!平方|立方|每)[^\W\d_])+|-?\d")
_SIGNS = re.compile(r"(%|\^\\circ)(?: ?([CF])\b)?((?: ?[^\W\d_]{2,})*)$")
_MODIFIERS = {"sq", "cu", "per"}


class Unit(NamedTuple):
    measures: tuple[str, ...] = ()  # in one spelling
    words: frozenset[str] = frozenset()  # what is counted, or in which direction

    def agrees_with(self, other: "Unit") -> bool:
        """Either may say less than the other: 4 km agrees with 4 km north, but 4 km south does not."""
        if self.measures != other.measures and all(set(u.measures) - _MODIFIERS for u in (self, other)):
            return False
        ours, theirs = ({*unit.measures, *unit.words} for unit in (self, other))
        return ours <= theirs or theirs <= ours


def split_unit(text: str) -> tuple[str, Unit]:
    """The value, and the words after it. Where those are no unit, they stay in the value."""
    flat = plain(text)
    if (sign := _SIGNS.search(flat)) and not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        value = flat[: sign.start()].strip()
        scale = {"C": ["celsius"], "F": ["fahrenheit"]}.get(sign[2], [])
        words = ["percent" if sign[1] == "%" else "deg", *scale, *sign[3].split()]
    elif (tail := _TAIL.search(flat)) and re.search(
        r"(?:[\d})]|\\pi)$", value := flat[: tail.start()].strip()
    ):
        words = _WORD.findall(tail[0].replace("/", " per ").replace(r"\cdot", " "))
        typeset = bool(re.search(rf"\\text ?\{{ ?{re.escape(words[0])}", text)) or not words[0].isascii()
        if words[0].lower() in _SCALES:
            value = rf"({value}) \cdot 10^{{{_SCALES[words.pop(0).lower()]}}}"
        elif not _reads_as_a_word(words[0], typeset, spaced=flat[tail.start() - 1] == " "):
            return text, Unit()
    else:
        return text, Unit()
    others = [word.lower() for word in words if not (_measure(word) or word[-1].isdigit())]
    if any(_NOT_UNITS.fullmatch(word.removesuffix("s") if len(word) > 4 else word) for word in others):
        return text, Unit()
    return value, Unit(_measures(words), frozenset(map(_singular, others)) - {"unit", "of", "the", "a"})


def _measure(word: str) -> str | None:
    if word in _SYMBOLS:
        return word
    names = (word.lower(), word.lower().removesuffix("s"))
    return next((table[name] for name in names for table in (_UNITS, _SI) if name in table), None)


def _measures(words: list[str]) -> tuple[str, ...]:
    """m/s^2, m s^-2 and meters per square second are all (m, per, sq, s)."""
    found: list[str] = []
    for word in words:
        if word[-1].isdigit():
            power = {"1": [], "2": ["sq"], "3": ["cu"]}.get(word[-1], [word])
            found[-1:-1] = ["per", *power] if word[0] == "-" else power
        elif measure := _measure(word):
            found += {"mph": ["mi", "per", "h"], "kph": ["km", "per", "h"]}.get(measure, [measure])
    return tuple(found)


def _singular(word: str) -> str:
    return re.sub(r"(?:ie|y|e|(?<!s))s?$", "", word, count=1) or word


def _reads_as_a_word(word: str, typeset: bool, spaced: bool) -> bool:
    """Tells units from variables: 2 m is twice m, 2 abc a product, but 2 \\text{ m} and 2 cm are lengths."""
    if _measure(word):
        return typeset or len(word) > 3 or (len(word) > 1 and (spaced or word in ("cm", "km", "kg")))
    if typeset:
        return len(word) > 1 or word >= "\u4e00"  # one Chinese character is a word
    return spaced and len(word) > 3 and bool(re.search("[aeiou]", word)) and list(word) != sorted(word)
