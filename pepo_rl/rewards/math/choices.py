"""Reads the letter of a multiple-choice answer, alone or before the choice's text."""

import re

from pepo_rl.rewards.math.notation import plain, squeezed

_ALONE = re.compile(r"\(([A-Ja-e])\)|([A-J])[).]?")
_LABELLED = re.compile(
    r"(?:\( ?([A-J]) ?\)[.:]? ?|([A-J]) ?(?:\) ?|[.:] |- (?=[a-zA-Z]{3})))(?![+*/=^_,])(.+)"
)
# A second choice, or a denial of the first. "(D) Vitamin A" has neither.
_HEDGE = re.compile(
    r"\([A-J]\)|\b[A-J][.):] |(?:^|\bor |^and |/ ?)[A-J]\b(?! [a-z]{2})"
    r"|^(?:or|and)\b|^is (?:not|wrong|incorrect)"
)


def split_choice(text: str) -> tuple[str, str]:
    """The letter and the text after it, each empty where there is none."""
    if alone := _ALONE.fullmatch(squeezed(text)):
        return (alone[1] or alone[2]).upper(), ""
    labelled = _LABELLED.fullmatch(plain(text))
    if not labelled or _HEDGE.search(labelled[3]):
        return "", ""
    # With its \text{}, if the label had one to itself: that tells a unit from a variable.
    typeset = re.fullmatch(r"\\text\{[^{}]{1,6}\} ?(.+)", text)
    return labelled[1] or labelled[2], typeset[1] if typeset and plain(typeset[1]) == labelled[
        3
    ] else labelled[3]
