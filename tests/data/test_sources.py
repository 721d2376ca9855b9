import json

import pytest

from pepo_rl.config.data import DataConfig
from pepo_rl.data.sources import check_sources
from pepo_rl.errors import UserError

GSM8K_CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files:
  - {split: train, path: socratic/train-*}
---
"""


def answers(prompts):
    return [prompt.problem.answer for prompt in prompts]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "data/trian.jsonl"}, "no such file or folder; did you mean data/train.jsonl"),
        ({"train": "elsewhere/train.jsonl"}, "no such file"),
        ({"train": "data/absent"}, "no such file"),
        ({"train": "data/*.csv"}, "no file matches"),
        ({"train": "math-500"}, "did you mean math500"),
        ({"eval": ["math500", "absent.csv"]}, r"data.eval\[1\]=absent.csv: there is no such file"),
        ({"train": "data/train.jsonl:test"}, "for folders and hub datasets only"),
        ({"train": "data:test"}, "no split 'test'; choose among train"),
        ({"train": [{"path": "gsm8k", "wieght": 1}]}, r"data.train\[0\] has no key 'wieght'"),
        ({"train": [{"path": "gsm8k", "weight": 0}]}, "weight must be a number above 0"),
        ({"train": [{"path": "gsm8k", "weight": 1}, "deepmath"]}, "every source a weight"),
        ({"train": {"path": "gsm8k", "reward": "maths"}}, "reward must be math, code"),
        ({"train": {"path": "gsm8k:test", "split": "train"}}, "its split twice"),
        ({"train": {"path": "gsm8k", "name": "../x"}}, "may hold only letters"),
        ({"train": [{"path": p, "name": "x"} for p in ("gsm8k", "amc")]}, "two sources are named 'x'"),
        ({"train": []}, "data.train names no source"),
        ({"eval": False}, "data.eval must be a file"),
        ({"holdout": 0}, "data.holdout must be"),
        ({"eval_limit": -1}, "data.eval_limit must be"),
    ],
)
def test_a_mistake_is_named_before_anything_is_read(write, settings, message):
    write("data/train.jsonl", "")
    with pytest.raises(UserError, match=message):
        check_sources(DataConfig(**settings))


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        ("org/name:test", ("org/name", None, None, "test")),
        ("org/name@refs/pr/3:main:test", ("org/name", "refs/pr/3", "main", "test")),
        ("hf://org/name@v1", ("hf://org/name", "v1", None, None)),
        ("/home/me@lab/*.jsonl", ("/home/me@lab/*.jsonl", None, None, None)),
    ],
)
def test_a_string_gives_revision_config_and_split(path, parts):
    (source,) = DataConfig(train=path).sources("train")
    assert (source.path, source.revision, source.config, source.split) == parts


def test_a_folder_gives_each_role_its_split_and_a_glob_gives_every_match(load, write, sums):
    for start, name in enumerate(("train-1.jsonl", "train-2.parquet", "test.jsonl", ".cache/train.jsonl")):
        write(f"set/{name}", sums(1, start))
    corpus = load("set", eval="set")
    assert (answers(corpus.train), answers(corpus.evals["set"])) == (["1", "2"], ["3"])
    assert answers(load("set/*.jsonl").train) == ["3", "1"]
    write("set/more.jsonl", sums(1, 9))
    with pytest.raises(UserError, match=r"more\.jsonl is not; write set:train"):
        load("set")


def test_a_missing_shard_is_noticed(load, write, sums):
    write("set/data/train-00000-of-00002.parquet", sums(1))
    with pytest.raises(UserError, match="only 1 of the 2 files"):
        load("set")


def test_saved_datasets_are_read(load, sums):
    from datasets import Dataset, DatasetDict

    splits = DatasetDict(train=Dataset.from_list(sums(4)).select([3, 1]), test=Dataset.from_list(sums(1, 8)))
    splits.save_to_disk("saved", num_shards={"train": 2, "test": 1})
    corpus = load("saved", eval="saved/test")
    assert (answers(corpus.train), answers(corpus.evals["test"])) == (["4", "2"], ["9"])


def test_gsm8k_takes_its_main_config_and_evaluates_on_its_test_split(load, write):
    write("openai/gsm8k/README.md", GSM8K_CARD)
    for name, gold in {"main/train": "1,234", "main/test": "5", "socratic/train": "6"}.items():
        write(
            f"openai/gsm8k/{name}-00000-of-00001.parquet", [{"question": name, "answer": f"So.\n#### {gold}"}]
        )
    corpus = load("gsm8k", eval="gsm8k")
    assert (answers(corpus.train), answers(corpus.evals["gsm8k"])) == (["1234"], ["5"])
    assert answers(load("gsm8k:socratic:train").train) == ["6"]
    with pytest.raises(UserError, match="choose among main, socratic"):
        load("openai/gsm8k")
    custom = load("gsm8k", eval="gsm8k", reward="my.py:score")
    assert (custom.train[0].reward, custom.evals["gsm8k"][0].reward) == (None, "math")


def test_dapo_loses_its_repeats_and_conflicts_and_keeps_its_wording(load, write):
    rows = [
        {
            "prompt": [{"role": "user", "content": f'{q} End with "Answer:".'}],
            "reward_model": {"ground_truth": a},
        }
        for q, a in (("A", "1"), ("B", "2"), ("B", "3"))
    ]
    write("BytedTsinghua-SIA/DAPO-Math-17k/data/dapo-math-17k.parquet", rows * 100)
    corpus = load("dapo_math")
    assert [prompt.problem.messages for prompt in corpus.train] == [rows[0]["prompt"]]
    assert corpus.counts["train"]["dapo_math"]["conflicting_answers"] == 1


def test_the_math_benchmarks_and_deepmath_read_as_laid_out_on_the_hub(load, write):
    one = "data/train-00000-of-00001.parquet"
    write(f"zwhe99/DeepMath-103K/{one}", [{"question": "Q", "final_answer": "Yes", "r1_solution_1": "So."}])
    write("HuggingFaceH4/MATH-500/test.jsonl", [{"problem": "A", "solution": "So.", "answer": r"\pi"}])
    write(f"HuggingFaceH4/aime_2024/{one}", [{"ID": "1", "Problem": "B", "Answer": "025"}] * 32)
    write("math-ai/aime25/test.jsonl", [{"problem": "C", "answer": r"336^\circ"}])
    write(f"AI-MO/aimo-validation-amc/{one}", [{"problem": "D", "answer": 142.0}])
    corpus = load("deepmath", eval=["math500", "aime24", "aime25", "amc"], prompt_column="question")
    golds = {name: answers(prompts) for name, prompts in corpus.evals.items()}
    assert golds == {"math500": [r"\pi"], "aime24": ["025"], "aime25": [r"336^\circ"], "amc": ["142"]}
    assert corpus.counts["train"]["deepmath"]["guessable_answers"] == 1


def test_the_code_sets_bring_their_reward_and_livecodebench_is_its_six_files(load, write, tmp_path):
    info = [{"function_declaration": "def f(x):"}]
    row = {"question": "K", "solution": "x", "test": "def test_f(): f(1)", "test_info": info}
    write("KodCode/KodCode-Light-RL-10K/data/train-00000-of-00001.parquet", [row])
    cases = json.dumps([{"input": "1", "output": "1", "testtype": "stdin"}])
    for part in ("", *"234567"):
        row = {"question_content": f"Q{part}", "public_test_cases": cases, "difficulty": f"d{part}"}
        write(f"livecodebench/code_generation_lite/test{part}.jsonl", [row])
    corpus = load("kodcode", eval="livecodebench")
    assert corpus.rewards == {"code"} and corpus.train[0].reward == "code"
    assert "def f(x):" in corpus.train[0].problem.messages[0]["content"]
    assert [p.problem.difficulty for p in corpus.evals["livecodebench"]] == [
        "d",
        "d2",
        "d3",
        "d4",
        "d5",
        "d6",
    ]
    (tmp_path / "livecodebench/code_generation_lite/test4.jsonl").unlink()
    with pytest.raises(UserError, match=r"release_v6 needs test4\.jsonl"):
        load("kodcode", eval="livecodebench")


def test_splits_are_named_in_any_case(load, write, sums):
    write("set/Train.jsonl", sums(1))
    write("set/Test.jsonl", sums(1, 5))
    corpus = load("set", eval="set")
    assert (answers(corpus.train), answers(corpus.evals["set"])) == (["1"], ["6"])
