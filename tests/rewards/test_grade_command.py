import json

import pytest

from pepo_launch.cli import main


@pytest.fixture
def grade(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows, *arguments, name="rows.jsonl"):
        (tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        status = main(["grade", name, *arguments, "reward.workers=2"])
        out, err = capfd.readouterr()
        assert "\x1b" not in out
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_one_line_a_row_in_order(grade):
    rows = [{"answer": number, "response": rf"\boxed{{{number - number % 2}}}"} for number in range(600)]
    rows += [
        {"answer": "1", "response": None},
        {"answer": None, "response": r"\boxed{1}"},
        {"answer": "1", "response": r"\boxed{1}", "finish_reason": "length"},
        {"answer": "1", "response": "\\boxed{\x1b[2J}", "id": "last"},
    ]
    status, lines, err = grade(rows)
    assert status == 0
    assert [line["reward"] for line in lines] == [1, 0] * 300 + [0] * 4
    assert [line["status"] for line in lines[600:]] == ["no_answer", "error", "truncated", "ok"]
    assert (lines[-1]["row"], lines[-1]["id"]) == (604, "last")
    assert "601 ok" in err


def test_settings_and_a_table(grade):
    table = "Week 3\nTruth;Response;Finish Reason\n025;It is 25.;stop\n3;It is 4.;\n3;It is 3;length\n"
    _, lines, err = grade(table, "reward.last_number=true", "data.answer_column=Truth", name="rows.csv")
    assert [line["reward"] for line in lines] == [1, 0, 0]
    assert lines[2]["status"] == "truncated" and "rows.csv has its header on row 2" in err


def test_the_recipe_chooses_the_grader_and_the_prompt_as_in_a_run(grade, tmp_path):
    rows = [{"question": "Q", "answer": 5, "response": "It is 5"}]
    assert [grade(rows, *words)[1][0]["reward"] for words in ([], ["recipe=quickstart"])] == [0, 1]
    (tmp_path / "mine.py").write_text("def f(text, problem): raise KeyError(problem.messages)")
    [line] = grade(rows, "reward.function=[mine.py:f,math]", "data.system_prompt=Hello")[1]
    assert "'Hello'" in line["detail"] and "Reason step by step" in line["detail"]


def test_a_column_that_only_other_rows_have_is_none_for_trl(grade, tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, **kwargs): return kwargs['level']")
    rows = [{"prompt": "A", "response": ""}, {"prompt": "B", "response": "", "level": 2}]
    assert [line["reward"] for line in grade(rows, "--reward", "mine.py:f")[1]] == [None, 2]


def test_a_draft_inside_reasoning_that_the_template_opened_earns_nothing(grade):
    rows = [{"answer": "5", "response": text} for text in (r"\boxed{5}", r"Hm.</think> \boxed{5}")]
    _, lines, _ = grade(rows, "--opens-reasoning")
    assert [(line["reward"], line["status"]) for line in lines] == [(0, "no_answer"), (1, "ok")]


def test_a_custom_reward_that_prints(grade, tmp_path):
    source = "print('loading')\ndef f(text, problem): return print('hi') or len(text) * problem.weight"
    (tmp_path / "math.py").write_text(source)
    _, lines, err = grade([{"response": "abc", "weight": 0.5}, {"response": "a"}], "--reward", "math.py:f")
    assert [(line["reward"], line["status"]) for line in lines] == [(1.5, "ok"), (0, "error")]
    assert "loading" in err


def test_a_custom_reward_gets_the_prompt_that_was_named(grade, tmp_path):
    (tmp_path / "mine.py").write_text("def f(text, problem): return len(problem.messages[0]['content'])")
    rows = [{"question": "A", "problem": "BC", "response": ""}]
    _, lines, _ = grade(rows, "reward=custom", "reward.function=mine.py:f", "data.prompt_column=problem")
    assert [line["reward"] for line in lines] == [2]


@pytest.mark.parametrize("names", [("test", "entry_point"), ("Test", "Entry Point")])
def test_code(grade, names):
    tests = dict(zip(names, ("def check(f): assert f() == 1", "one"), strict=True))
    rows = [tests | {"response": f"```python\ndef one(): return {value}\n```"} for value in (1, 2)]
    _, lines, _ = grade(rows, "--reward", "code", "reward.sandbox=false")
    assert [line["reward"] for line in lines] == [1, 0]


@pytest.mark.parametrize(
    ("rows", "arguments", "cause"),
    [
        ([{"answer": "1", "output": "1"}], [], "row 1: there is no response column"),
        ([{"response": "1"}], [], "row 1: no answer column was found"),
        ([{"response": "1", "answer": [1, 2]}], [], "row 1: the answer [1, 2] has several parts"),
        ([{"response": "1", "test": "def test_f(): ...", "solution": "f = 1"}], [], "set reward=code"),
        ([{"response": "1", "answer": "1"}], ["data.prompt_column=q"], "no prompt column 'q'"),
        ([{"answer": "1", "response": ["1"]}], [], "must be text"),
        ([{"answer": "B", "response": "B"}], ["reward.last_number=true"], "'B' is not a number"),
        ([], [], "no rows"),
        ([], ["--reward", "maths"], "'maths'"),
        ([], ["--reward", "absent.py:f"], "no file absent.py"),
        ([], ["reward.timout=1"], "did you mean reward.timeout"),
        ([], ["reward.timeout=soon"], "reward.timeout: Value 'soon'"),
        ([], ["reward.timeout=${soon}"], "reward.timeout: "),
    ],
)
def test_a_mistake_gets_one_message(grade, rows, arguments, cause):
    status, lines, err = grade(rows, *arguments)
    assert (status, lines, err.count("\n")) == (2, [], 1)
    assert cause in err
