"""Tells a quantity's unit from words that change its value."""

import re

from pepo_rl.rewards.notation import plain

_SPELLINGS = """
    mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre
    in inch inches; ft foot feet; yd yard; mi mile; mph; kph
    mg milligram; g gram; kg kilogram; lb pound; oz ounce; ton; ml milliliter millilitre; l liter litre
    gal gallon; cup; s sec second; min minute; h hr hour; day; week; month; yr year
    deg degree; rad radian; dollar usd; cent; euro; percent pct; am; pm; sq square; cu cubic; per
"""
_UNITS = {word: names.split()[0] for names in re.split("[;\n]", _SPELLINGS) for word in names.split()}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# After a number these hedge it, deny it or compute with it.
_NOT_UNITS = re.compile(
    r"or|and|not?|nor|never|is|isn|maybe|perhaps|possibly|least|most|than|above|below|over|if|unless|except"
    r"|wrong|incorrect|false|plus|minus|divided|squared|cubed|factorial|root|power|pi|mod|modulo|base|dozen"
    r"|half|halve|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth|millionth)"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|negative|repeating|hundred|thousand|\w+illion"
    r"|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|alpha|beta|gamma|delta|theta|lambda|sigma|omega"
)
# ++ keeps a long word whole: trying every way to cut it in six would take minutes.
_WORDS = re.compile(r"(?<![a-zA-Z\\^_])(?:[a-zA-Z]++(?:\^\{?[23]\}?| \^\{?[23]\}?|\.)?[ /]*){1,6}$")
_DEGREES = re.compile(r"\^\\circ ?(?:[CF]|\\text\{ ?[CF]\})?$")


def split_unit(text: str) -> tuple[str, tuple[str, ...]]:
    """The value, and its unit in one spelling. Nouns that are no measure, such as apples, leave no unit."""
    if text.endswith("%"):
        return text[:-1].strip(), ("percent",)
    if (degrees := _DEGREES.search(text)) and not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        return text[: degrees.start()].strip(), ("deg",)
    flat = plain(text)
    tail = _WORDS.search(flat)
    value = flat[: tail.start()].strip() if tail else ""
    if not tail or not re.search(r"(?:[\d})]|\\pi)$", value):
        return text, ()
    words = re.findall(r"[a-z]+|[23]", tail[0].lower().replace("/", " per "))
    typeset = bool(re.search(rf"\\text ?\{{ ?{re.escape(words[0])}", text, re.IGNORECASE))
    spaced = flat[tail.start() - 1] == " "
    if words[0] in _SCALES:
        value = rf"({value}) \cdot 10^{{{_SCALES[words.pop(0)]}}}"
    elif not _reads_as_a_word(words[0], typeset, spaced):
        return text, ()
    known = [_UNITS.get(word) or _UNITS.get(word.removesuffix("s")) for word in words]
    for word, unit in zip(words, known, strict=True):
        if not unit and _NOT_UNITS.fullmatch(word.removesuffix("s") if len(word) > 4 else word):
            return text, ()
    powers = [{"2": "sq", "3": "cu"}[word] for word in words if word.isdigit()]
    unit_words = [*powers, *filter(None, known)]
    if unit_words in (["mph"], ["kph"]):
        unit_words = ["mi" if unit_words == ["mph"] else "km", "per", "h"]
    return value, () if set(unit_words) <= {"sq", "cu", "per"} else tuple(unit_words)


def _reads_as_a_word(word: str, typeset: bool, spaced: bool) -> bool:
    """As against variables: 2 m is twice m, and 2 abc a product, but 2 \\text{ m} and 2 cm are lengths."""
    if word in _UNITS or word.removesuffix("s") in _UNITS:
        return typeset or len(word) > 3 or (len(word) > 1 and (spaced or word in ("cm", "km", "kg")))
    if typeset:
        return len(word) > 1
    return spaced and len(word) > 3 and bool(re.search("[aeiou]", word)) and list(word) != sorted(word)
