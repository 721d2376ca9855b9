import json
import pickle
import re
import tracemalloc

import numpy as np
import pytest
from omegaconf import OmegaConf

from pepo_rl.config.data import DataConfig
from pepo_rl.data.corpus import load_corpus, load_evals
from pepo_rl.data.rows.instructions import MATH
from pepo_rl.errors import UserError
from tests.shared_data import shared_file

CODE = {"question": "Double x.", "test": "def test_f():\n    assert f(1) == 2\n"}


def answers(prompts):
    return [prompt.problem.answer for prompt in prompts]


def test_a_row_becomes_a_prompt(load, write, renderer):
    rows = [
        {"id": 7, "Input": "Q", "target": 71.0, "level": 2.0, "difficulty": 3},
        {"id": 7, "Input": "R", "target": "1/2"},
    ]
    first, second = load(write("sums.jsonl", rows)).train
    assert (first.problem.id, first.problem.answer, first.problem.columns) == (
        "7",
        "71",
        {"difficulty": 3},
    )
    assert renderer.tokenizer.decode(first.ids) == f"<|bos|>u:Q\n\n{MATH}<|end|>a:"
    assert (second.index, second.source, second.reward, second.problem.id) == (1, "sums", None, "7#2")


def test_faults_are_counted_shown_and_left_out(load, write):
    pairs = [
        ("A", 1),
        ("A", "1.0"),
        ("B", 2),
        ("B", 3),
        ("C", ""),
        ("D", r"\frac{1"),
        ("E" * 200, 5),
        ("F", "No"),
    ]
    corpus = load(write("a.jsonl", [{"question": q, "answer": a} for q, a in pairs]), max_prompt_tokens=200)
    assert answers(corpus.train) == ["1", "No"]
    counts = json.loads(json.dumps(corpus.counts))["train"]["a"]
    expected = {"rows": 8, "duplicates": 1, "conflicting_answers": 1, "unreadable_golds": 2, "too_long": 1}
    assert counts.items() >= (expected | {"guessable_answers": 1}).items()
    assert any(
        re.search(r"max_prompt_tokens: 1, left out \(a.jsonl, row 7: 267 tokens", n) for n in corpus.notes
    )


def test_the_length_limit_is_exact(load, write):
    path = write("a.jsonl", [{"question": "é" * n, "answer": n} for n in range(1, 700)])
    corpus = load(path, instruction="", max_prompt_tokens=1206)  # two tokens a letter, and six round them
    assert len(corpus.train) == 600
    assert len(corpus.train[-1].ids) == corpus.longest_prompt == 1206


def test_the_held_out_split_is_the_same_for_every_seed_row_order_and_length_limit(load, write, sums):
    rows = sums(100)
    corpus = load(write("a.jsonl", rows), eval="auto", holdout=12)
    held = set(answers(corpus.evals["holdout"]))
    assert len(held) == 12 and held | set(answers(corpus.train)) == {str(n + 1) for n in range(100)}
    assert [prompt.index for prompt in corpus.train] == list(range(88))
    other = load(write("b.jsonl", rows[::-1]), eval="auto", holdout=12, seed=1)
    assert set(answers(other.evals["holdout"])) == held
    longer = write(
        "c.jsonl", [row | {"question": row["question"] + " " * 99 * (row["answer"] % 2)} for row in rows]
    )
    short = load(longer, eval="auto", holdout=12, instruction="", max_prompt_tokens=50)
    assert set(answers(short.evals["holdout"])) == held


def test_a_small_file_keeps_most_of_its_problems(load, write, sums):
    assert len(load(write("a.jsonl", sums(20)), eval="auto").evals["holdout"]) == 4
    tiny = load(write("b.jsonl", sums(4)), eval="auto")
    assert (len(tiny.train), tiny.evals) == (4, {}) and "no evaluation" in tiny.notes[-1]


def test_a_held_out_question_is_not_trained_on_in_other_wording(load, write, sums):
    shouted = [row | {"question": row["question"].upper()} for row in sums(50)]
    corpus = load([write("a.jsonl", sums(50)), write("b.jsonl", shouted)], eval="auto")
    assert len(corpus.evals["holdout"]) == 20
    assert not set(answers(corpus.evals["holdout"])) & set(answers(corpus.train))


def test_overlap_with_a_benchmark_is_seen_through_dapos_wording(load, write, sums):
    wording = (
        "Solve the following math problem step by step. The last line of your response should be of the form "
        "Answer: $Answer (without quotes) where $Answer is the answer to the problem.\n\n{question}\n\n"
        'Remember to put your answer on its own line after "Answer:".'
    )
    train = write("a.jsonl", [row | {"question": wording.format(**row)} for row in sums(10)])
    corpus = load(train, eval=[write("x/test.jsonl", sums(5, start=7)), write("y/test.jsonl", sums(1))])
    assert (corpus.counts["train"]["a"]["overlap"], len(corpus.train)) == (4, 6)
    assert list(corpus.evals) == ["test", "test_y"]


def test_evaluation_alone_reads_no_training_data_and_keeps_a_benchmark_whole(write, sums, renderer):
    path = write("bench.jsonl", [*sums(29), {"question": "Q", "answer": None}])

    def evals(seed=0, **settings):
        return load_evals(DataConfig(**settings), reward="math", renderer=renderer, seed=seed).evals

    assert len(evals(train="absent.jsonl", eval=path)["bench"]) == 30
    some, again = (answers(evals(seed, eval=path, eval_limit=5)["bench"]) for seed in (0, 1))
    assert some == again != ["1", "2", "3", "4", "5"] and len(some) == 5
    trained = load_corpus(DataConfig(train=path), reward="math", renderer=renderer, seed=3)
    assert answers(evals(train=path)["holdout"]) == answers(trained.evals["holdout"])


def test_sources_mix_by_weight_each_with_its_reward(write, sums, renderer):
    write("sums.jsonl", sums(10))
    write("code.jsonl", [CODE | {"question": f"Task {n}"} for n in range(30)])
    mix = "train=[{path: sums.jsonl, weight: 3}, {path: code.jsonl, weight: 1, reward: code, name: py}]"
    data = OmegaConf.to_object(OmegaConf.merge(DataConfig, OmegaConf.from_dotlist([mix, "eval=null"])))
    corpus = load_corpus(data, reward="math", renderer=renderer, seed=0)
    drawn = [(prompt.source, prompt.reward) for prompt in corpus.draw(1, 8)]
    assert (drawn.count(("sums", None)), drawn.count(("py", "code"))) == (6, 2)
    np.testing.assert_allclose(corpus.source_weights, [0.75 / 10] * 10 + [0.25 / 30] * 30)
    assert corpus.rewards == {"math", "code"}


def test_sources_without_weights_share_one_epoch(load, write, sums):
    corpus = load([write("a.jsonl", sums(3)), write("b.jsonl", sums(10, start=2))])
    assert sorted(prompt.index for step in (1, 2, 3) for prompt in corpus.draw(step, 4)) == list(range(12))
    assert corpus.counts["train"]["b"]["duplicates"] == 1


def test_the_fingerprint_follows_the_content_and_not_the_file(load, write, sums):
    rows = sums(5)
    fingerprint = load(write("a.jsonl", rows)).fingerprint
    assert load(write("b.parquet", rows), seed=1).fingerprint == fingerprint
    changed = [[*rows[:4], rows[4] | change] for change in ({"answer": 0}, {"question": "Q"}, {"tests": "x"})]
    others = {load(write("c.jsonl", content)).fingerprint for content in (*changed, rows[::-1])}
    assert len(others | {fingerprint, load("a.jsonl", system_prompt="S").fingerprint}) == 6


def test_large_tests_stay_on_disk_until_a_problem_is_sent_away(load, write):
    rows = [{"question": f"Q{n}", "private_test_cases": str(n) * 1_000_000} for n in range(10)]
    corpus = load(write("a.jsonl", rows), reward="code")
    tracemalloc.start()
    prompts = list(corpus.train)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1_000_000
    assert pickle.loads(pickle.dumps(prompts[3].problem)).columns == {"private_test_cases": "3" * 1_000_000}


def test_generated_problems_are_right_and_the_test_split_is_unseen(load):
    corpus = load("word_problems", eval="word_problems", instruction="", reward="my.py:score")
    assert (len(corpus.train), len(corpus.evals["word_problems"])) == (2000, 256)
    assert corpus.counts["train"]["word_problems"]["overlap"] == 0
    for prompt in corpus.train:
        numbers = map(int, re.findall(r"\d+", prompt.problem.messages[0]["content"]))
        a, b = sorted(numbers, reverse=True)
        result = {"add": a + b, "subtract": a - b, "multiply": a * b, "divide": a / b}
        assert int(prompt.problem.answer) == result[prompt.problem.operation]


@pytest.mark.parametrize(
    ("name", "reward", "problems", "answer"),
    [
        ("mawps_eval.jsonl", "math", 128, "71"),
        ("math500.jsonl", "math", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("amc_aimo_validation.jsonl", "math", 83, "142"),
        ("gsm8k_train_1k.jsonl", "math", 1000, "72"),
        ("deepmath_1k.jsonl", "math", 1000, "1"),
        ("dapo_math_1k.parquet", "math", 996, "-3"),
        ("humaneval.jsonl", "code", 164, None),
        ("kodcode_60.jsonl", "code", 60, None),
        ("lcb_graded_200.jsonl", "code", 200, None),
    ],
)
def test_public_datasets_load_unchanged(load, name, reward, problems, answer):
    train = load(str(shared_file(name)), reward=reward, max_prompt_tokens=10_000).train
    assert (len(train), train[0].problem.answer) == (problems, answer)
    assert train[0].problem.messages[-1]["content"].endswith(MATH) == (
        reward == "math" and "dapo" not in name
    )


def test_a_row_of_totals_is_no_problem(load, write):
    with pytest.raises(UserError, match="row 3: 'Total' marks a row of totals"):
        load(write("a.csv", "question,answer\nq,1\nTotal,1\n"))
