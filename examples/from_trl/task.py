"""Rows and rewards, written as TRL expects them."""

import re

from datasets import Dataset

dataset = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
        for a in range(10, 20)
        for b in range(10, 20)
    ]
)


def correct(completions, answer, **kwargs):
    last_numbers = [re.findall(r"\d+", completion[0]["content"])[-1:] for completion in completions]
    return [float(last == [gold]) for last, gold in zip(last_numbers, answer, strict=True)]


def brief(completions, **kwargs):
    return [-len(completion[0]["content"]) / 100 for completion in completions]
