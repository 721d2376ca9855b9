import subprocess
import sys

import numpy as np
import pytest

from pepo_rl.model.packing import pack
from pepo_rl.records import Family


def numbered(shapes):
    """Families in which every token is a different number."""
    count = 0

    def ids(length):
        nonlocal count
        count += length
        return np.arange(count - length, count, dtype=np.int32)

    return [Family(ids(prompt), tuple(map(ids, responses))) for prompt, responses in shapes]


def sizes(rounds):
    return [sorted(len(row.input_ids) if row.members else 0 for row in rows) for rows in rounds]


def contexts(row):
    """For each place in the row, the tokens that it sees."""
    seen = []
    for length, prompt_start, prompt_length in row.segments:
        prompt, start = row.input_ids[prompt_start : prompt_start + prompt_length].tolist(), len(seen)
        seen += [prompt + row.input_ids[start : start + k + 1].tolist() for k in range(length)]
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_every_token_is_predicted_once_from_its_own_context(seed):
    rng = np.random.default_rng(seed)
    count, ranks, limit = rng.integers(1, 9), int(rng.integers(1, 6)), int(rng.choice([1, 30, 60, 120, 999]))
    families = numbered([(rng.integers(1, 20), rng.integers(1, 30, rng.integers(7))) for _ in range(count)])
    rounds = pack(families, limit, ranks)

    assert all(len(rows) == ranks and any(row.members for row in rows) for rows in rounds)
    rows = [row for rows in rounds for row in rows if row.members]
    assert sorted(member for row in rows for member in row.members) == [
        (f, r) for f, family in enumerate(families) for r in range(len(family.responses))
    ]
    for row in rows:
        pairs = [(families[f].prompt_ids.tolist(), families[f].responses[r].tolist()) for f, r in row.members]
        assert len(row.input_ids) <= limit or len(row.members) == 1
        assert sorted(row.input_ids) == sorted(
            {t for prompt, response in pairs for t in prompt + response[:-1]}
        )
        assert row.lengths.tolist() == [len(response) for _, response in pairs]
        assert row.targets.tolist() == [token for _, response in pairs for token in response]
        seen = contexts(row)
        assert row.positions.tolist() == [len(tokens) - 1 for tokens in seen]
        assert [seen[place] for place in row.predictors] == [
            prompt + response[:k] for prompt, response in pairs for k in range(len(response))
        ]


@pytest.mark.parametrize(
    ("shapes", "limit", "ranks", "expected"),
    [
        ([], 100, 2, []),
        ([(10, [11] * 4)] * 4, 100, 1, [[100], [100]]),
        ([(10, [11] * 4)] * 4, 1000, 2, [[100, 100]]),  # whole families where they balance
        ([(10, [11] * 8)], 1000, 4, [[30, 30, 30, 30]]),  # split sooner than leave ranks idle
        ([(500, [3] * 8)], 1000, 2, [[0, 516]]),  # but not when the prompt is nearly all the work
        ([(10, [11] * 8)], 50, 1, [[50], [50]]),
        ([(10, [200, 11, 11])], 50, 1, [[209], [30]]),
    ],
)
def test_shapes_worked_on_paper(shapes, limit, ranks, expected):
    assert sizes(pack(numbered(shapes), limit, ranks)) == expected


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_long_tailed_batch_fills_its_rounds_evenly(ranks):
    rng = np.random.default_rng(0)
    families = numbered([(200, rng.lognormal(7, 0.8, 8).clip(1, 4096).astype(int)) for _ in range(64)])
    tokens = np.array([200 + sum(len(ids) - 1 for ids in family.responses) for family in families])
    rounds = sizes(pack(families, 16_384, ranks))
    assert sum(max(rows) for rows in rounds) < 1.1 * tokens.sum() / ranks
    # A family that fits is kept whole, and no two that are over half the limit can share a row.
    assert len(rounds) <= np.ceil(1.1 * (tokens > 16_384 / 2).sum() / ranks)


@pytest.mark.parametrize("shape", [(0, [3]), (3, [2, 0])])
def test_an_empty_prompt_or_response_is_an_error(shape):
    with pytest.raises(ValueError, match="at least one token"):
        pack(numbered([shape]), 100, 1)


def test_the_driver_s_modules_load_no_torch():
    code = "import sys, pepo_rl.model.flops, pepo_rl.model.packing; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
