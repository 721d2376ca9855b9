"""Writes problems.jsonl: short word problems whose numbers are too large to work out unaided."""

import json
import random
from pathlib import Path

FORMS = {
    "A depot has {a} crates with {b} bolts in each. How many bolts is that?": lambda a, b, c: a * b,
    "A mill makes {b} sacks a day for {a} days, and sells {c}. How many are left?": lambda a, b, c: a * b - c,
    "A hall has {a} rows of {b} seats, and {c} more upstairs. How many seats?": lambda a, b, c: a * b + c,
    "{a} adults and {c} children each pay {b} coins. How many coins in all?": lambda a, b, c: (a + c) * b,
}

chance = random.Random(0)
with Path(__file__).with_name("problems.jsonl").open("w") as file:
    for form, answer in list(FORMS.items()) * 64:
        a, b, c = (chance.randint(101, 999) for _ in range(3))
        print(json.dumps({"question": form.format(a=a, b=b, c=c), "answer": answer(a, b, c)}), file=file)
