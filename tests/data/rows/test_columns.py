import pytest

from pepo_rl.data.rows.columns import comparable, find_answer, find_prompt
from pepo_rl.errors import UserError

USER = [{"role": "user", "content": "Q"}]


def read_answer(row, column=None):
    cell = find_answer(row, column)
    return cell and cell.value


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"Final Answer": " 025 "}, "025"),
        ({"target": 71.0}, "71"),
        ({"answer": 0}, "0"),
        ({"answer": ["5"]}, "5"),
        ({"answer": "2 + 2 = 4\n#### 1,234"}, "1234"),
        ({"answer": "#### 1,2"}, "1,2"),
        ({"answer": "Work.\n#### 7", "final_answer": 7.0}, "7"),
        ({"reward_model": {"ground_truth": "-3"}, "answer": "the working"}, "-3"),
        ({"reward_model": "{'ground_truth': '-3'}"}, "-3"),
        ({"label": "4", "solution": "5"}, "4"),
        ({"solution": r"$\frac{1}{2}$"}, r"$\frac{1}{2}$"),
        ({"solution": r"Not \boxed{1} but \boxed{\{\frac{1}{2}\}}."}, r"\{\frac{1}{2}\}"),
        ({"solution": r"It is $\boxed 2$."}, "2"),
        ({"solution": r"So $x = \boxed{1}$ or $x = \boxed{2}$."}, r"\boxed{1}, \boxed{2}"),
        ({"solution": r"It is \boxed{1"}, None),
        ({"solution": "We add them to get 4."}, None),
        ({"answer": "", "solution": "4"}, None),
        ({"question": "Q"}, None),
    ],
)
def test_the_answer_is_found(row, answer):
    assert read_answer(row) == answer


def test_a_dotted_path_reaches_into_dicts_and_lists():
    row = {"Info": {"golds": ["1", "2"]}, "a.b": "3", "answer": "4"}
    assert [read_answer(row, path) for path in ("info.golds.1", "a.b", "info.golds.2")] == ["2", "3", None]


@pytest.mark.parametrize(
    "row",
    [
        {"PROBLEM": "Q"},
        {"input": "Q", "label": "1"},
        {"instruction": "Q", "input": ""},
        {"prompt": USER, "question": "raw"},
        {"context_messages": USER},
        {"messages": '[{"role": "user", "content": "Q"}]'},
        {"conversations": [{"from": "human", "value": "Q"}]},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]},
    ],
)
def test_the_prompt_is_found(row):
    assert find_prompt(row).value == USER


@pytest.mark.parametrize(
    ("read", "row", "message"),
    [
        (read_answer, {"answer": "1", "final_answer": "2"}, "'answer' and 'final_answer' differ"),
        (find_prompt, {"question": "A", "problem": "B"}, "data.prompt_column"),
        (find_prompt, {"messages": [*USER, {"role": "assistant", "content": "4"}]}, "give the answer away"),
        (find_prompt, {"prompt": [{"role": "user", "content": [{"type": "other"}]}]}, "not text"),
        (find_prompt, {"prompt": [{"role": "usr", "content": "Q"}]}, "needs a role"),
        (find_prompt, {"prompt": 5}, "must be text or a list of messages"),
    ],
)
def test_nothing_doubtful_is_guessed(read, row, message):
    with pytest.raises(UserError, match=message):
        read(row)


def test_only_spellings_of_one_number_compare_equal():
    assert {comparable(text) for text in ("025", "25", "25.00", " 25.")} == {"25"}
    assert len({comparable(text) for text in ("25", "250", "2.5", "2.05", "-25", "0", "0.25")}) == 7
