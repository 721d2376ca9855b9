import base64
import json
import os
import pickle
import zlib

import pytest

from pepo_rl.rewards.code import suites
from pepo_rl.rewards.code.suites import suite_fault
from tests.rewards.grading import rows

CASES = json.dumps([{"input": "1", "output": "é", "testtype": "stdin"}], ensure_ascii=False)


def packed(value, protocol=4):
    return {"private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(value, protocol))).decode()}


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
def test_private_cases_follow_the_public_ones(protocol):
    public = {"public_test_cases": [{"input": "0", "output": "a"}]}
    assert suites.read_suite(public | packed(CASES, protocol)).pairs == [("0", "a"), ("1", "é")]


def test_a_real_row_decodes():
    pairs = suites.read_suite(rows("lcb_one_full_row.jsonl")[0]).pairs
    assert pairs[1] == ("1\nabc\n", "YES\n")


def test_a_pickle_is_never_loaded(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match="other than one string"):
        suites.read_suite(packed(MakesAFolder()))
    assert not (tmp_path / "made").exists()


def test_unpacking_is_capped(monkeypatch):
    monkeypatch.setattr(suites, "_LARGEST_CASES", 1000)
    with pytest.raises(ValueError, match="more than 1,000 bytes"):
        suites.read_suite(packed(CASES + " " * 100_000))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({}, "no tests"),
        ({"public_test_cases": "[]"}, "no tests"),
        ({"public_test_cases": "[{"}, "cannot be read"),
        ({"public_test_cases": '[{"input": "1"}]'}, "an input and an output"),
        ({"public_test_cases": CASES, "metadata": "{"}, "metadata"),
        ({"test": "def check(candidate): ..."}, "entry_point"),
        ({"test": "def check(f): ...", "entry_point": "Solution().add"}, "not a function's name"),
    ],
)
def test_unusable_tests_are_named(columns, cause):
    assert cause in suite_fault(columns)


@pytest.mark.parametrize("name", ["humaneval", "kodcode_60", "lcb_graded_200"])
def test_public_sets_are_usable(name):
    assert not any(suite_fault(row) for row in rows(f"{name}.jsonl"))
