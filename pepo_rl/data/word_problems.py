"""One-step word problems, easy enough for a 135M model to get some right and learn the rest."""

import random
from collections.abc import Iterator
from typing import Any

SPLITS = {"train": range(2000), "test": range(2000, 2256)}

_NAMES = (
    "Ada Amir Bella Carlos Chloe Dev Elena Farid Grace Hana Ivan Jade Kofi Leo Lucy Maya Mei Nina Noah Omar "
    "Priya Rosa Sam Tara Theo Uma Victor Wen Yusuf Zoe"
)
_THINGS = (
    "acorns apples badges balloons beads buttons candles cards coins cookies crayons lemons magnets marbles "
    "muffins pebbles pencils plums postcards ribbons shells stamps stickers tickets"
)
_HOLDERS = (("bag", "bags"), ("basket", "baskets"), ("box", "boxes"), ("jar", "jars"), ("tray", "trays"))
_TEMPLATES = {
    "add": (
        "{one} has {a} {things} and finds {b} more. How many {things} does {one} have now?",
        "{one} has {a} {things}. {two} has {b} {things}. How many {things} do they have together?",
        "A {holder} holds {a} {things}. {one} puts in {b} more. How many {things} are in the {holder} now?",
        "{one} bought {a} {things} on Monday and {b} on Friday. How many {things} did {one} buy in total?",
        "{one} had {a} {things}. Then {two} gave {one} {b} more. How many {things} does {one} have?",
        "One {holder} has {a} {things} and another has {b}. How many {things} are there in all?",
    ),
    "subtract": (
        "{one} has {a} {things} and gives {b} to {two}. How many {things} does {one} have left?",
        "A {holder} holds {a} {things}. {one} takes out {b}. How many {things} are left in the {holder}?",
        "{one} had {a} {things} but lost {b} of them. How many {things} does {one} still have?",
        "{one} has {a} {things} and {two} has {b}. How many more {things} does {one} have than {two}?",
        "A shop had {a} {things} and sold {b}. How many {things} remain?",
        "{one} needs {a} {things} and already has {b}. How many more {things} does {one} need?",
    ),
    "multiply": (
        "{one} has {a} {holders} with {b} {things} in each. How many {things} does {one} have?",
        "Every {holder} holds {b} {things}. How many {things} do {a} {holders} hold?",
        "{one} buys {b} {things} a day for {a} days. How many {things} does {one} buy?",
        "{one} lays out {a} rows of {b} {things}. How many {things} is that?",
        "{one} gives {b} {things} to each of {a} friends. How many {things} does {one} give away?",
    ),
    "divide": (
        "{one} shares {a} {things} equally among {b} friends. How many {things} does each friend get?",
        "{one} packs {a} {things} into {holders} of {b}. How many {holders} does {one} fill?",
        "{one} splits {a} {things} evenly between {b} {holders}. How many {things} go in each {holder}?",
        "{one} lays out {a} {things} in {b} equal rows. How many {things} are in each row?",
    ),
}


def word_problems(split: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Numbered rows, the same in every run. No question occurs twice, within a split or across them."""
    chance = random.Random(0)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < SPLITS[split].stop:
        row = _problem(chance)
        rows.setdefault(row["question"], row)
    return enumerate(list(rows.values())[SPLITS[split].start :], start=1)


def _problem(chance: random.Random) -> dict[str, Any]:
    (operation,) = chance.choices(list(_TEMPLATES), weights=(3, 3, 2, 2))
    larger = chance.randint(10, 40) if chance.random() < 0.25 else chance.randint(2, 9)
    x, y = chance.randint(2, 9), larger
    if operation in ("multiply", "divide"):
        y = min(y, chance.randint(10, 12))
    a, b, answer = {
        "add": (y, x, x + y),
        "subtract": (x + y, x, y),
        "multiply": (x, y, x * y),
        "divide": (x * y, x, y),
    }[operation]
    one, two = chance.sample(_NAMES.split(), 2)
    holder, holders = chance.choice(_HOLDERS)
    question = chance.choice(_TEMPLATES[operation]).format(
        a=a, b=b, one=one, two=two, things=chance.choice(_THINGS.split()), holder=holder, holders=holders
    )
    return {"question": question, "answer": str(answer), "operation": operation}
