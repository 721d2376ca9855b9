from functools import partial

import pytest

from pepo_rl.data.rows.instructions import MATH, worded

CASES = '[{"input": "1", "output": "1"}]'


def text(problem, reward="math", instruction=None, **columns):
    return worded([{"role": "user", "content": problem}], columns, reward, instruction, None)[-1]["content"]


def test_each_reward_has_its_wording_and_the_setting_replaces_it():
    assert text("Q") == f"Q\n\n{MATH}"
    assert text("Q", instruction="Be brief.") == "Q\n\nBe brief."
    assert text("Q", instruction="") == text("Q", "my.py:score") == "Q"


@pytest.mark.parametrize(
    ("problem", "has_its_own"),
    [
        ('Q\n\nRemember to put your answer on its own line after "Answer:".', True),
        (r"Q Put your final answer within \boxed{}.", True),
        (r"Q Use \boxed{} for the answer.", True),
        (r"Find the order. \( \boxed{} \)", False),
        ('Q Output the final answer after "####".', True),
        ("Q Put the answer in <answer> </answer> tags.", True),
        ("Q Give your answer as a fraction.", False),
    ],
)
def test_a_prompt_with_its_own_instruction_gets_no_second(problem, has_its_own):
    assert (text(problem) == problem) == has_its_own


def test_a_system_prompt_replaces_the_rows():
    messages = [{"role": "system", "content": "old"}, {"role": "user", "content": "Q"}]
    assert [m["content"] for m in worded(messages, {}, "math", "", "new")] == ["new", "Q"]
    assert [m["content"] for m in worded(messages, {}, "math", "", None)] == ["old", "Q"]


@pytest.mark.parametrize("instruction", [None, "", "Be brief."])
def test_code_prompts_say_what_the_tests_will_call(instruction):
    task = partial(text, "Q", "code", instruction)
    assert "stdin" in task(public_test_cases=CASES, starter_code="", metadata="{}")
    called = task(public_test_cases=CASES, starter_code="class Solution:\n  def f(self):")
    assert "```python\nclass Solution:\n  def f(self):\n```" in called and "stdin" not in called
    assert "`f`" in task(public_test_cases=CASES, metadata='{"func_name": "f"}')
    assert "`f`" in task(entry_point="f")
    assert "stdin" not in task(public_test_cases=None, test="def test_f(): ...")
    assert "def f(x):" in task(test_info=[{"function_declaration": "def f(x):"}])


def test_a_bare_function_is_to_be_completed():
    assert "Complete the Python function" in text('def f(x):\n    """Doubles."""\n', "code", entry_point="f")
