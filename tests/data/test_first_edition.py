"""A run that 57d2edc began reads its data as that release did. The fingerprints are that release's own."""

import json

import pytest
from datasets import Dataset, Features, Json, Value

from pepo_rl.data.problems import Reading

CASES = {
    "overlap": ("math", {"train": "odd.jsonl", "eval": "bench.jsonl", "max_prompt_tokens": 200}),
    "holdout": ("math", {"train": "odd.jsonl", "eval": "auto", "max_prompt_tokens": 200, "eval_limit": 5}),
    "table": ("math", {"train": "odd.csv", "eval": "auto"}),
    "json_cells": ("custom", {"train": "cells.parquet", "eval": "auto"}),
}
RELEASED = {
    "overlap": ["4b6cfa32559599f0", "0c28f4aef9f2338a"],
    "holdout": ["2a3d0f52fe2c9510", "6cc0da119f5e362f"],
    "table": ["b28998b08dec6663", "9c8b4b91a0a0cb84"],
    "json_cells": ["4520db0c0242ef54", "d3717b316bf1defb"],
}


def write_files():
    rows = [{"question": f"What is {n} + 1?" + " Go." * 9 * (n % 7), "answer": n + 1} for n in range(40)]
    odd = [
        {"image": "1.png"},
        {"tools": [{"name": "add"}]},
        {"answer": "B"},
        {"answer": "2-Jan"},
        {"table": "a"},
    ]
    odd.append({"question": json.dumps([{"name": "pat", "role": "user", "content": "Q"}])})
    mixed = [row | cells for row, cells in zip(rows, odd + [{}] * 34, strict=True)]
    for name, own in (("odd.jsonl", mixed), ("bench.jsonl", rows[20:30])):
        with open(name, "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in own)
    Dataset.from_list(
        [{"question": f"Q{n}", "answer": f"{n},5", "choices": ["a", "b"]} for n in range(10)]
    ).to_csv("odd.csv")
    secrets = [{"prompt": f"Guess {min(n, 20)}.", "limits": {"most": n}} for n in range(40)]
    Dataset.from_list(secrets, Features(prompt=Value("string"), limits=Json())).to_parquet("cells.parquet")


def fingerprints(corpus):
    return [corpus.fingerprint, *(own["fingerprint"] for own in corpus.counts["eval"].values())]


@pytest.mark.parametrize("name", CASES)
def test_rows_cells_and_split_are_those_of_the_release(load, name):
    write_files()
    reward, settings = CASES[name]
    corpus = load(**settings, reward=Reading(reward, last_number=True, screens_rows=False))
    assert fingerprints(corpus) == RELEASED[name]
