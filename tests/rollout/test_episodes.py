"""Real steps of several turns, against plain transformers on the saved ids."""

import json
import os
import re
from itertools import groupby

import numpy as np
import psutil
import pytest
import yaml
from numpy.testing import assert_allclose
from transformers import AutoTokenizer

import pepo_launch
from benchmarks.sabotage import Fault
from pepo_launch.cli import main
from tests.jobs import on_cpus_or, started
from tests.reference import assert_matches_plain_torch, proximal_c, sampling_error, saved_rows

pytestmark = pytest.mark.slow


def pieces(run, row):
    """The texts of the model's turns, and between them of what was inserted."""
    tokenizer = AutoTokenizer.from_pretrained(run.tokenizer)
    runs = groupby(zip(row["response_ids"], row["sampled"], strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in pairs]) for _, pairs in runs]


def assert_exact(run):
    replay = assert_matches_plain_torch(run)
    for step in range(1, len(run.metrics()) + 1):
        rows = saved_rows(run, step)
        assert sum(not all(row["sampled"]) for row in rows) > 1
        for row in rows:
            others = ~np.array(row["sampled"])
            assert not np.array([row[name] for name in ("logprobs", "entropies", "token_advantages")])[
                :, others
            ].any()
            assert row["sampled"][-1] and len(others) <= run.settings()["rollout"]["max_new_tokens"]
        if not run.settings()["run"]["max_staleness"]:
            assert sampling_error(replay.at(step - 1), rows, 0.9).max() < 1e-3


def test_tools(train, with_tools, capsys):
    train(*with_tools, "data.eval=auto")
    run = train(*with_tools, "data.eval=auto", "run.steps=2")
    assert_exact(run)
    rows, line = saved_rows(run, 1), run.metrics()[0]
    for row in rows:
        sampled = np.array(row["sampled"])
        weights = proximal_c(np.array(row["entropies"])[sampled], 5) if row["score"] else 1.0
        assert_allclose(np.array(row["token_advantages"])[sampled], row["advantage"] * weights, rtol=1e-5)
    texts = [pieces(run, row) for row in rows]
    assert line["turns"] == np.mean([len(own) // 2 + 1 for own in texts]) and max(map(len, texts)) == 5
    assert line["response_tokens"] == sum(sum(row["sampled"]) for row in rows)
    assert 0 < line["tool_errors"] < line["tool_calls"] and line["recomputed_tokens"] == 0
    answered = [pair for own in texts for pair in zip(own[::2], own[1::2], strict=False)]
    sums = [(re.findall(r'"a": (\d+)', said), answer) for said, answer in answered if "Error" not in answer]
    sums = [(terms, answer) for terms, answer in sums if len(terms) == answer.count("t:")]
    assert len(sums) > 5
    assert all(answer == "".join(f"t:{int(a) + 7}<|end|>" for a in terms) + "a:" for terms, answer in sums)

    samples = [json.loads(line) for line in (run.samples(0) / "holdout.jsonl").read_text().splitlines()]
    assert all(s["turns"] == sum(m["role"] == "assistant" for m in s["messages"]) for s in samples)
    capsys.readouterr()
    assert main(["replay", str(run.path)]) == 0 and "are the same" in capsys.readouterr().out
    assert main(["analyze", "samples", str(run.path)]) == 0 and "turns: " in capsys.readouterr().out
    assert main(["eval", f"model.path={run.path}", f"run.dir={run.path.parent / 'eval'}"]) == 0
    [again] = (run.path.parent / "eval").glob("eval/*/holdout.jsonl")
    assert again.read_text() == (run.samples(2) / "holdout.jsonl").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "loss.anchor=learner learner.updates_per_step=2 loss.denominator=responses loss.objective=gspo",
        "loss.objective=custom loss.function={workshop}/losses.py:everything loss.args.scale=0.1 loss.kl=0.1",
        pytest.param(
            "method=pespo rollout.prompts_per_step=32 advantage.first_pass=1 run.steps=2",
            marks=pytest.mark.long,
        ),
        pytest.param("run.max_staleness=1 run.steps=3", marks=pytest.mark.long),
        "rollout.top_p=0.98 loss.anchor=learner learner.updates_per_step=2",
    ],
)
def test_other_losses_and_schedules_see_the_sampled_tokens_alone(train, with_tools, workshop, words):
    assert_exact(train(*with_tools, *words.format(workshop=workshop).split()))


def test_an_environment_gives_the_score_and_a_deterministic_run_repeats(train, talker, with_tools):
    words = [
        with_tools[0],
        f"rollout.environment={talker}/my.py:Game",
        *with_tools[3:],
        "run.deterministic=true",
    ]
    run = train(*words)
    assert_exact(run)
    for row in saved_rows(run, 1):
        texts = pieces(run, row)
        lengths = [len(re.sub(r"<\|(bos|eos|end|stop \d+)\|>", "", text)) for text in texts[::2]]
        assert [re.sub(r"/\d", "", text) for text in texts[1::2]] == [f"u:{n}<|end|>a:" for n in lengths[:-1]]
        assert row["finish_reason"] == "length" or row["score"] == sum(lengths) % 2
    assert saved_rows(train(*words, name="again"), 1) == saved_rows(run, 1)


def test_an_environment_with_no_reward_leaves_the_last_turn_to_the_runs(train, talker, with_tools):
    words = "reward=math", "reward.function=null", "data.instruction=null", "loss.entropy_bonus=0.01"
    run = train(with_tools[0], f"rollout.environment={talker}/my.py:Echo", *with_tools[3:], *words)
    assert run.metrics()[0]["turns"] > 1.5 and not run.metrics()[0]["verifier_errors"]
    assert "no_answer" in {row["status"] for row in saved_rows(run, 1)}


def test_trls_environment_gives_each_episode_its_prompt_and_tools(train, talker, with_tools):
    words = f"rollout.environment={talker}/my.py:Sum", f"reward.function={talker}/my.py:large"
    run = train(with_tools[0], *with_tools[3:], *words, "loss.anchor=learner", "learner.updates_per_step=2")
    assert_exact(run)
    tokenizer, starts = AutoTokenizer.from_pretrained(run.tokenizer), set()
    for row in saved_rows(run, 1):
        total = int(re.search(r"Start at (\d)\.<\|end\|>a:$", tokenizer.decode(row["prompt_ids"]))[1])
        starts.add((row["group"], total))
        totals = [total, *map(int, re.findall(r"t:(\d+)", "".join(pieces(run, row)[1::2])))]
        assert totals == sorted(totals)
        assert row["finish_reason"] == "length" or row["score"] == totals[-1] % 2 + 10 * (totals[-1] > 12)
    assert len(starts) > len({group for group, _ in starts})


def test_a_tool_that_always_raises_is_shown_once_and_stops_the_run(train, with_tools, tmp_path, capsys):
    (tmp_path / "own.py").write_text("def add(a: int, b: int):\n    raise ConnectionError('no server')")
    run = train(*with_tools, f"rollout.tools=[{tmp_path}/own.py:add]", status=1)
    said = "".join(capsys.readouterr())
    assert said.count("the tool add failed on problem") == 1 and 'own.py", line 2, in add' in said
    assert not run.metrics()


def test_a_broken_or_edited_environment_stops_the_run(train, talker, with_tools, tmp_path, capsys):
    train(with_tools[0], f"rollout.environment={talker}/my.py:Broken", "rollout.max_new_tokens=90", status=1)
    assert "the environment: ZeroDivisionError in my.py" in capsys.readouterr().err
    (file := tmp_path / "own.py").write_text((talker / "my.py").read_text())
    words = with_tools[0], f"rollout.environment={file}:Game", f"rollout.tools=[{talker}/my.py:add]"
    train(*words, name="edited")
    file.write_text(file.read_text() + "# another")
    train(*words, "run.steps=2", name="edited", status=2)
    assert "the environment has changed" in capsys.readouterr().err


def test_a_signal_does_not_wait_for_a_tool(train, talker, with_tools, tmp_path, monkeypatch):
    monkeypatch.setenv("DRIVER", str(os.getpid()))
    monkeypatch.setenv("MARK", str(tmp_path / "called"))
    (tmp_path / "own.py").write_text((talker / "my.py").read_text() + "add = stuck")
    before = set(psutil.Process().children(recursive=True))
    run = train(*with_tools, f"rollout.tools=[{tmp_path}/own.py:add]", "rollout.tool_timeout=900", status=75)
    left = psutil.wait_procs(set(psutil.Process().children(recursive=True)) - before, 5)[1]
    assert not run.metrics() and all(process.status() == psutil.STATUS_ZOMBIE for process in left)


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("rollout.tools=[{file}:add]", "chat template does not describe tools"),
        ("rollout.tools=[{file}:counted]", "missing a type hint"),
        ("rollout.tools=[{file}:add,{file}:add]", "two tools named add"),
        ("rollout.tools=[pyhton]", "must be file.py:name"),
        ("rollout.environment={file}:add", "no method step"),
        ("rollout.max_turns=0", "at least 1"),
    ],
)
def test_refusals(train, talker, capsys, word, cause):
    train(word.format(file=talker / "my.py"), status=2)
    assert cause in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.vllm
def test_on_vllm_with_two_learners(tiny_run, with_tools, tmp_path):
    on_cpus_or(3)
    words = "rollout.engine=vllm learner.workers=2 run.steps=2 cluster.share_devices=false"
    with started(tiny_run, tmp_path, *with_tools, *words.split()) as job:
        assert job.watch() == 0 and not job.survivors(), job.output
    assert_exact(job.folder)
    for line in job.folder.metrics():  # a later turn reads again only what did not fill a block of 32
        assert line["recomputed_tokens"] < 32 * 32 * (line["turns"] - 1)


@pytest.mark.long
def test_streaming_two_engines_and_one_that_is_replaced(tiny_run, with_tools, tmp_path):
    on_cpus_or(3)
    words = "rollout.workers=2 run.steps=3 cluster.share_devices=false learner.updates_per_step=2"
    faults = [Fault("engine", "generation", 2, moment=0.3)]
    with started(tiny_run, tmp_path, *with_tools, *words.split(), faults=faults) as job:
        assert job.watch() == 0 and not job.survivors() and "Replacing it" in job.output, job.output
    assert_exact(job.folder)


@pytest.mark.long
def test_a_tool_and_an_environment_from_a_notebook(tiny_run, talker, with_tools, tmp_path):
    exec((talker / "my.py").read_text(), cell := {"__name__": "__main__"})
    words = tiny_run(tmp_path / "run", *with_tools)
    settings = {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in words)}
    run = pepo_launch.train(settings | {"rollout.tools": [cell["add"]], "rollout.environment": cell["Game"]})
    assert (
        run.metrics[0]["tool_calls"] > run.metrics[0]["tool_errors"] and not run.metrics[0]["verifier_errors"]
    )
