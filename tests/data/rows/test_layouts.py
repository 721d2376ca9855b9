"""The layouts of public datasets. The files in tests/cases are model-labelled."""

import json
from pathlib import Path

import pytest
from tokenizers import AddedToken

from pepo_launch.cli import main
from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.errors import UserError
from tests.tiny import tiny_tokenizer

CASES = Path(__file__).parents[2] / "cases"


@pytest.fixture
def read(load, write):
    def read(source, **settings):
        path = str(CASES / source) if isinstance(source, str) else write("a.jsonl", source)
        problems = [prompt.problem for prompt in load(path, **{"instruction": ""} | settings).train]
        return [(problem.messages[-1]["content"], problem.answer) for problem in problems]

    return read


def test_a_story_and_an_input_are_part_of_the_question(read):
    assert read("body_and_question.jsonl")[1] == (
        "Six vans carry 7 crates each. How many crates are there?",
        "42",
    )
    assert read("instruction_and_input.jsonl")[0] == ("Add the numbers.\n\n13, 8", "21")
    assert read([{"passage": "P.", "question": "Q?", "answer": 1}]) == [("P.\n\nQ?", "1")]
    assert read([{"body": "P.", "question": "P. Q?", "answer": 1}]) == [("P. Q?", "1")]


def test_choices_by_index(read):
    rows = read("choices_index.jsonl")
    assert rows[0][0] == "Which of these is a prime number?\n\nA. 21\nB. 27\nC. 29\nD. 33"
    assert [answer for _, answer in rows] == ["C", "A", "B"]


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ["x", "y", "z"], "answer": "B", "answer_index": 1},
        {"options": ["A)x", "B)y", "C)z"], "correct": "B"},
        {"options": ["(A) x", "(B) y", "(C) z"], "label": "(B)"},
        {"options": "a ) x , b ) y , c ) z", "correct": "b"},
        {"options": "A) x B) y C) z", "Answer": "B"},
        {"options": {"A": "x", "B": "y", "C": "z"}, "answer": "y"},
        {"choices": "['x', 'y', 'z']", "answer": "1"},
        {"choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"A": "x", "B": "y", "C": "z", "D": "", "answer": "B"},
        {"option_1": "x", "option_2": "y", "option_3": "z", "answer": "y"},
    ],
    ids=str,
)
def test_choices_in_each_layout(read, columns):
    assert read([{"question": "Q"} | columns]) == [("Q\n\nA. x\nB. y\nC. z", "B")]


@pytest.mark.parametrize(
    ("answers", "letters"), [([1, 3], "AC"), ([2, 0], "CA"), ([2, 7], "AC"), (["2", "1"], "AB")]
)
def test_the_whole_file_says_what_a_number_means(read, answers, letters):
    rows = [{"question": f"Q{n}", "choices": ["2", "1", "7"], "answer": a} for n, a in enumerate(answers)]
    assert "".join(answer for _, answer in read(rows)) == letters


def test_choices_that_the_question_lists_are_not_repeated(read):
    row = {"question": "Q (A) x (B) y", "choices": ["x", "y"], "answer": 1}
    assert read([row]) == [(row["question"], "B")]


def test_the_right_answer_is_shuffled_among_the_wrong_ones(read):
    (question, letter), _ = read("gpqa_layout.csv")
    assert f"\n{letter}. Krypton" in question and all(
        gas in question for gas in ("Nitrogen", "Chlorine", "Methane")
    )
    rows = [
        {"question": f"Q{n}", "correct_answer": "r", "distractor1": "v", "distractor2": "w"}
        for n in range(90)
    ]
    assert read(rows) == read(rows[::-1], seed=1)[::-1]
    assert all(f"{letter}. r" in question for question, letter in read(rows))
    assert min([letter for _, letter in read(rows)].count(letter) for letter in "ABC") > 15


def test_a_template_builds_the_question(read, capsys):
    row = {"a": 2.0, "Info": {"b": "{a}"}, "choices": ["x", "y"], "answer": 1}
    template = r"{a} {info.b} \boxed{answer} \boxed{{}} x^{a}" + "\n{choices}"
    assert read([row], prompt_template=template) == [
        ("2 {a} \\boxed{answer} \\boxed{} x^{a}\nA. x\nB. y", "B")
    ]
    with pytest.raises(UserError, match=r"row 1: .*prompt_template column 'c'"):
        read([row], prompt_template="{c}")
    assert (
        main(
            ["data", "show", str(CASES / "body_and_question.jsonl"), "data.prompt_template={Question} {Body}"]
        )
        == 0
    )
    assert "How many jars are left? A shelf" in capsys.readouterr().out


def test_the_notes_show_a_prompt_and_what_was_not_used(load, write):
    row = {"id": 1, "question": "Q", "answer": "about 5", "system": "Be brief.", "level": 2}
    corpus = load(write("a.jsonl", [row]), instruction="")
    notes = "\n".join(corpus.notes)
    assert "| <|bos|>u:Q<|end|>a:\n  whose answer is: about 5" in notes
    assert "not used: 'system', 'level'" in notes and "does not see 'system'," in notes
    assert corpus.counts["train"]["a"]["verbatim_golds"] == 1
    named = load(str(CASES / "body_and_question.jsonl"), prompt_column="Question")
    assert "does not see 'Body'" in "\n".join(named.notes)


def test_listed_golds_are_unwrapped(read):
    golds = [answer for _, answer in read("ground_truth_json_list.parquet")]
    assert golds[:2] == ["36", r"\frac{3}{7}"] and json.loads(golds[2]) == ["0.5", r"\frac{1}{2}"]


def test_tests_are_not_taken_for_math_golds(load):
    path = str(CASES / "math_and_code_mixed.parquet")
    for reward, problems in (("math", 1), ("code", 2)):
        (counts,) = load(path, reward=reward).counts["train"].values()
        assert (counts["problems"], counts["unreadable_golds"]) == (problems, 3 - problems)


def test_the_hint_for_a_dict_works(load, read):
    with pytest.raises(UserError, match=r"reward=custom.*answer_column=reward_model\.ground_truth\.target$"):
        read("countdown_dict.parquet")
    assert read("countdown_dict.parquet", answer_column="reward_model.ground_truth.target")[0][1] == "17"
    problem = load(str(CASES / "countdown_dict.parquet"), reward="my.py:f").train[0].problem
    assert problem.reward_model["ground_truth"] == {"numbers": [3, 4, 5], "target": 17}


def test_a_rendered_prompt_is_used_as_it_is_by_a_model_with_that_template(load):
    path = CASES / "prompt_already_templated.jsonl"
    with pytest.raises(UserError, match=r"row 1: .*<\|im_start\|>, from the chat template of another model"):
        load(str(path))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken("<|im_start|>", special=True)])
    ids = load(str(path), renderer=PromptRenderer(tokenizer)).train[0].ids
    assert tokenizer.decode(ids) == json.loads(path.read_text().splitlines()[0])["prompt"]


@pytest.mark.parametrize("name", ["apps_taco", "contests", "mbpp", "openr1", "verl_ground_truth"])
def test_code_layouts_are_read_and_graded(read, write, capsys, name):
    row = json.loads((CASES / f"code_{name}.jsonl").read_text())
    ((question, _),) = read([row], reward="code")
    assert ("assert triple(2) == 6" if name == "mbpp" else "stdin") in question
    wrong = row | {"response": row["response"].replace("a+b", "a*b").replace("3 * n", "6")}
    assert main(["grade", write("b.jsonl", [row, wrong]), "--reward", "code"]) == 0
    verdicts = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(verdict["reward"], verdict["status"]) for verdict in verdicts] == [(1, "ok"), (0, "ok")]


@pytest.mark.parametrize(
    ("tests", "program"),
    [
        (
            {"input_output": {"fn_name": "f", "inputs": [[2], [5]], "outputs": [[4], [10]]}},
            "f = lambda n: 2 * n",
        ),
        (
            {"input_output": {"fn_name": "f", "inputs": [["a", 2]], "outputs": ["aa"]}},
            "f = lambda s, n: s * n",
        ),
        ({"input_output": {"inputs": [["1", "2"]], "outputs": [["2"]]}}, "input(); print(input())"),
        (
            {"test_list": ["assert sum(1, 2) == 3"], "code": "def sum(a, b): ..."},
            "def sum(a, b): return a + b",
        ),
        (
            {"test_setup_code": "root = Node(1)\r\nroot.left = 2", "test_list": ["assert size(root) == 2"]},
            "class Node:\n    def __init__(self, n): ...\ndef size(node): return node.left",
        ),
    ],
    ids=["wrapped", "bare", "lines", "built-in name", "set-up"],
)
def test_variants_of_the_code_layouts(write, capsys, tests, program):
    rows = [tests | {"response": f"```python\n{code}\n```"} for code in (program, "f = sum = lambda *_: 4")]
    assert main(["grade", write("b.jsonl", rows), "--reward", "code"]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0]


def test_grade_reads_choices_and_the_question(write, capsys):
    rows = [
        {"question": "Q", "choices": ["x", "y"], "answer": 1, "response": r"\boxed{B}"},
        {"question": r"Compute $2^{3}$.", "answer": 8, "response": r"\boxed{2^3}"},
        {"question": "A", "problem": "B", "answer": 8, "response": r"\boxed{2^3}"},
    ]
    assert main(["grade", write("b.jsonl", rows)]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0, 1]
