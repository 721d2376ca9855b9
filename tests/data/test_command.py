import json
import subprocess
import sys
from dataclasses import asdict

import pytest

from pepo_launch.cli import main
from pepo_launch.settings.compose import load_config
from tests.tiny import tiny_tokenizer


def test_show_prints_every_row_as_read_and_inert(write, capsys):
    write("a.csv", "Title\nq;Gold\n\x9b31mé\u2028;025\nB;\nB;None\n")
    settings = ["data.prompt_column=q", "data.instruction=''", "data.system_prompt=Hi: you"]
    assert main(["data", "show", "a.csv", *settings]) == 0
    out, err = capsys.readouterr()
    rows = [json.loads(line) for line in out.splitlines()]
    messages = [{"role": "system", "content": "Hi: you"}, {"role": "user", "content": "\x9b31mé\u2028"}]
    assert rows[0] == {"id": "a-1", "messages": messages, "answer": "025"}
    assert [row["answer"] for row in rows[1:]] == [None, "None"]
    assert "\x9b" not in out and "a.csv, row 4: the row has no answer" in err and "header on row 2" in err


def test_check_counts_faults_and_measures_lengths(write, sums, capsys):
    write("a.jsonl", [*sums(3), *sums(1), {"question": "x" * 99, "answer": 1}])
    write("b.jsonl", sums(2))
    tiny_tokenizer().save_pretrained("model")
    settings = ["model.path=./model", "data.max_prompt_tokens=100", "data.eval=[{path:b.jsonl,name:bench}]"]
    assert main(["data", "check", "a.jsonl", "--json", *settings]) == 0
    report = json.loads(capsys.readouterr().out)
    expected = {"rows": 5, "problems": 1, "duplicates": 1, "too_long": 1, "overlap": 2}
    assert report["train"]["a"].items() >= expected.items()
    assert (report["eval"]["bench"]["problems"], report["longest_prompt"]) == (2, 81)


def test_a_list_mixes_and_a_custom_reward_needs_no_function(write, capsys):
    write("a.jsonl", [{"prompt": "A"}])
    write("b.jsonl", [{"q": "B"}])
    assert main(["data", "show", "[a.jsonl,{path:b.jsonl,prompt_column:q}]", "reward=custom"]) == 0
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert [row["messages"][0]["content"] for row in rows] == ["A", "B"]


@pytest.mark.parametrize("recipe", [[], ["recipe=quickstart"], ["recipe=paper", "data.eval=null"]])
def test_show_gives_the_prompt_that_a_run_would_send(write, sums, load, capsys, recipe):
    config = load_config([f"data.train={write('a.jsonl', sums(1))}", *recipe])
    assert main(["data", "show", "a.jsonl", *recipe]) == 0
    shown = json.loads(capsys.readouterr().out)["messages"]
    assert shown == load(**asdict(config.data)).train[0].problem.messages
    assert ("boxed" in shown[0]["content"]) == (recipe != ["recipe=quickstart"])


def test_last_number_grading_refuses_an_answer_that_is_no_number(write, sums, capsys):
    write("a.jsonl", [*sums(3), {"question": "Price?", "answer": "$1,200"}, {"question": "Q", "answer": "B"}])
    assert main(["data", "check", "a.jsonl"]) == 0
    for words in (
        ["a.jsonl", "recipe=quickstart"],
        ["word_problems", "data.eval=a.jsonl", "reward.last_number=true"],
    ):
        assert main(["data", "check", *words]) == 2
        assert "a.jsonl, row 5: the answer 'B' is not a number" in capsys.readouterr().err


def test_rows_with_tests_are_taken_for_code(write, capsys):
    write("a.jsonl", [{"Question": "Q", "Test": "def test_f(): f()"}])
    assert main(["data", "check", "a.jsonl", "reward.function=null"]) == 0
    assert "1 problems to train on" in (printed := capsys.readouterr()).out and "reward=code" in printed.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent\x1b.jsonl"], r"absent\x1b.jsonl: there is no such file"),
        (["word_problems", "data.promt_column=q"], "there is no key data.promt_column"),
        (["word_problems", "data.holdout=few"], "data.holdout: Value 'few'"),
        (["word_problems", "reward=maths"], "there is no reward 'maths'"),
        (["word_problems", "model.path=./absent"], "there is no folder"),
    ],
)
def test_a_mistake_exits_with_status_2(capsys, words, message):
    assert main(["data", "check", *words]) == 2
    assert message in capsys.readouterr().err


def test_check_imports_nothing_heavy():
    program = (
        "import sys; from pepo_launch.cli import main; assert main(['data', 'check', 'word_problems']) == 0;"
        "print({'torch', 'transformers', 'datasets', 'sympy', 'huggingface_hub'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert printed.stdout.endswith("set()\n")


def test_check_takes_a_file_of_settings(write, sums, capsys):
    write("a.jsonl", sums(3))
    write("b.jsonl", sums(5)[3:])
    write("mix.yaml", "data:\n  train: [a.jsonl, b.jsonl]\n  eval: null\n")
    assert main(["data", "check", "mix.yaml", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)["train"]
    assert {name: own["problems"] for name, own in counts.items()} == {"a": 3, "b": 2}
