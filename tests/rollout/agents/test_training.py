"""Real steps through agents, against plain transformers on the saved ids."""

import json
import re
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose
from transformers import AutoTokenizer

from pepo_launch.cli import main
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import read_rollouts
from tests.jobs import on_cpus_or, started
from tests.reference import (
    assert_matches_plain_torch,
    group_advantages,
    proximal_c,
    sampling_error,
    saved_rows,
)
from tests.rollout.talker import CALLS, call, save_talker

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def real_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-real-key")


def agent(name, file="programs"):
    return f"rollout.agent={HERE}/{file}.py:{name}", "rollout.max_new_tokens=60", "rollout.group_size=4"


def episodes(run, step=1):
    return [
        list(rows) for _, rows in groupby(saved_rows(run, step), lambda row: (row["group"], row["sample"]))
    ]


def assert_exact(run):
    replay = assert_matches_plain_torch(run)
    for step in range(1, len(run.metrics()) + 1) if not run.settings()["run"]["max_staleness"] else ():
        rows = [row for row in saved_rows(run, step) if row["response_ids"]]
        assert sampling_error(replay.at(step - 1), rows, 0.9).max() < 1e-3


def turns_of(rows, column):
    """The column's sampled values, in the order of the calls."""
    turns = {}
    for row in rows:
        runs = groupby(zip(row["sampled"], row[column], strict=True), lambda pair: pair[0])
        sampled = [[value for _, value in pairs] for own, pairs in runs if own]
        turns |= dict(zip(row["turn_numbers"], sampled, strict=True))
    return [turns[number] for number in range(len(turns))]


def assert_plans_stop_at_a_letter(run):
    decode = AutoTokenizer.from_pretrained(run.tokenizer).decode
    plans = [turns_of(rows, "response_ids")[0] for rows in episodes(run)]
    assert not any(re.search("[a-zA-Z]", decode(ids[:-1], skip_special_tokens=True)) for ids in plans)
    assert sum(bool(re.fullmatch("[a-zA-Z]", decode(ids[-1:]))) for ids in plans) >= 4


def test_an_agent_of_several_sequences_resumes_and_is_evaluated(train, capsys, tmp_path):
    words = *agent("planner"), "data.eval=auto", "data.holdout=2"
    train(*words)
    run = train(*words, "run.steps=2")
    assert_exact(run)
    line = run.metrics()[0]
    assert (line["turns"], line["sequences"]) == (6, 5) and line["reward_part/length"] > 6
    assert line["response_tokens"] == sum(sum(row["sampled"]) for row in saved_rows(run, 1))
    rewards = np.reshape([rows[0]["reward"] for rows in episodes(run)], (4, 4)).tolist()
    advantages = np.ravel(list(map(group_advantages, rewards)))
    for rows, advantage, saved in zip(
        episodes(run), advantages, read_rollouts(run.rollouts_file(1)), strict=True
    ):
        assert [row["sequence"] for row in rows] == [0, 1, 2, 3, 4] and rows[0]["turn_numbers"] == [0, 3]
        entropies, credit, ids = (
            turns_of(rows, name) for name in ("entropies", "token_advantages", "response_ids")
        )
        weights = proximal_c(np.concatenate(entropies), 5) if rows[0]["score"] else 1.0
        assert_allclose(np.concatenate(credit), advantage * weights, rtol=1e-5)
        assert saved.rollout.response_ids.tolist() == np.concatenate(ids).tolist()
        # The second way on from the plan reads its very ids, which encoding its text would not give.
        opening = rows[0]["prompt_ids"] + ids[0]
        assert rows[3]["prompt_ids"][: len(opening)] == opening
    assert_plans_stop_at_a_letter(run)
    sample = json.loads((run.samples(2) / "holdout.jsonl").read_text().splitlines()[0])
    assert (sample["turns"], sample["sequences"]) == (6, 5)
    capsys.readouterr()
    assert main(["replay", str(run.path)]) == 0 and "are the same" in capsys.readouterr().out
    assert main(["analyze", "samples", str(run.path)]) == 0 and "Help with this" in capsys.readouterr().out
    assert main(["report", str(run.path), "--format", "html"]) == 0
    assert main(["eval", f"model.path={run.path}", f"run.dir={tmp_path / 'eval'}"]) == 0
    assert RunFolder(tmp_path / "eval").scores()[0].mean_score == run.scores()[-1].mean_score


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(
            "loss.anchor=learner learner.updates_per_step=2 loss.denominator=responses rollout.top_p=0.9",
            marks=pytest.mark.long,
        ),
        "run.max_staleness=1 run.steps=2 loss.denominator=max_length learner.max_tokens_per_micro_batch=70",
        # It runs out between two parallel calls.
        pytest.param("rollout.max_new_tokens=11 loss.entropy_bonus=0.1", marks=pytest.mark.long),
        pytest.param(
            "method=pespo rollout.group_size=1 advantage.first_pass=0 run.steps=12", marks=pytest.mark.long
        ),
    ],
)
def test_other_losses_and_schedules(train, words):
    run = train(*agent("planner"), *words.split())
    assert_exact(run)
    most = run.settings()["rollout"]["max_new_tokens"]
    assert all(sum(sum(row["sampled"]) for row in rows) <= most for rows in episodes(run))


def test_tool_calls_go_on_from_their_ids_and_a_deterministic_run_repeats(train, talker):
    words = *agent("with_tools"), f"model.path={talker / 'model'}", "run.deterministic=true"
    words += (f"reward.function={HERE}/programs.py:counted",)
    assert_exact(run := train(*words))
    line = run.metrics()[0]
    assert (line["turns"], line["sequences"], line["recomputed_tokens"]) == (3, 1, 0)
    assert line["tool_calls"] > line["tool_errors"] > 0
    assert saved_rows(train(*words, name="again"), 1) == saved_rows(run, 1)


def test_one_call_reads_a_plain_runs_prompt_and_the_judge_has_the_real_key(train, capsys):
    run = train(*agent("once"), f"reward.function={HERE}/programs.py:judged")
    plain = train("rollout.group_size=4", name="plain")
    assert [row["prompt_ids"] for row in saved_rows(run, 1)] == [
        row["prompt_ids"] for row in saved_rows(plain, 1)
    ]
    assert {row["status"] for row in saved_rows(run, 1)} == {"ok"}
    assert run.settings()["rollout"]["max_turns"] is None and plain.settings()["rollout"]["max_turns"] == 8


def test_each_failure_is_its_own_episodes(train, tmp_path, monkeypatch, capsys):
    (marks := tmp_path / "marks").mkdir()
    monkeypatch.setenv("MARKS", str(marks))
    kinds = ["silent", "raises", "hangs", "crashes", "endless", *["fine"] * 5]
    rows = [json.dumps({"question": f"Number {at}?", "kind": kind}) for at, kind in enumerate(kinds)]
    (tmp_path / "kinds.jsonl").write_text("\n".join(rows))
    words = f"data.train={tmp_path}/kinds.jsonl rollout.prompts_per_step=10 rollout.group_size=2 reward=math"
    run = train(*agent("unruly"), *words.split(), "reward.function=null", "rollout.tool_timeout=3")
    assert_exact(run)
    by_kind = {kinds[int(row["prompt"][7])]: row for row in saved_rows(run, 1)}
    assert [by_kind[kind]["status"] for kind in kinds[:6]] == [
        "error",
        "error",
        "timeout",
        "error",
        "truncated",
        "ok",
    ]
    assert by_kind["silent"]["score"] == 0 and by_kind["silent"]["response_ids"] == []
    assert "KeyError in programs.py" in by_kind["raises"]["detail"]
    assert (run.metrics()[0]["failures/agent/error"], run.metrics()[0]["failures/agent/timeout"]) == (6, 2)
    children = [int(mark.read_text()) for mark in marks.iterdir()]
    assert len(children) == 20 and (tmp_path / "key").read_text().startswith("pepo-")
    assert not [
        pid for pid in children if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
    ]
    assert "the agent failed on problem" in capsys.readouterr().err
    for command in (
        ["replay"],
        ["analyze", "samples"],
        ["analyze", "position"],
        ["report", "--format", "html"],
    ):
        assert main([*command, str(run.path)]) == 0


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("rollout.agent={here}/programs.py:judged", 2, "must be a function of the problem"),
        ("rollout.agent={here}/programs.py:once rollout.tools=[python]", 2, "runs its own tools"),
        ("rollout.agent={here}/programs.py:answers", 1, "return str(answer)"),
        ("rollout.agent={here}/programs.py:with_tools", 1, "chat template does not describe tools"),
    ],
)
def test_refusals(train, capsys, words, status, cause):
    train(*words.format(here=HERE).split(), "rollout.group_size=2", status=status)
    assert cause in capsys.readouterr().err


@pytest.mark.long
def test_openai_agents_with_a_tool_and_a_handoff(train, tmp_path):
    model = save_talker(
        tmp_path / "model", [*CALLS[:8], *(call("transfer_to_checker") + " " * n for n in range(60))]
    )
    run = train(*agent("with_handoff", "frameworks"), f"model.path={model}")
    assert_exact(run)
    line = run.metrics()[0]
    assert line["turns"] > line["sequences"] > 1 and line["reward_part/handed_off"] > 0
    assert max(map(len, episodes(run))) == 2 and not [name for name in line if name.startswith("failures")]


def test_smolagents(train):
    run = train(*agent("with_code", "frameworks"), "rollout.prompts_per_step=1")
    assert_exact(run)
    assert run.metrics()[0]["turns"] == 2 and {row["status"] for row in saved_rows(run, 1)} == {"ok"}


@pytest.mark.long
@pytest.mark.vllm
def test_on_vllm(tiny_run, tmp_path):
    on_cpus_or(2)
    words = "rollout.engine=vllm run.steps=2 cluster.share_devices=false"
    with started(tiny_run, tmp_path, *agent("planner"), *words.split()) as job:
        assert job.watch(sockets=True) == 0 and not job.survivors(), job.output
    assert_exact(job.folder)
    assert_plans_stop_at_a_letter(job.folder)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap, for a network that nothing leaves")
@pytest.mark.long
def test_verifiers_environments_of_one_turn_and_of_two_in_a_mix(tiny_run, tmp_path):
    for name in ("one_turn", "two_turns"):
        shutil.copy(HERE / f"{name}.py", tmp_path)
    words = "data.train=[verifiers:one_turn,verifiers:two_turns] data.eval=auto data.holdout=2"
    words = tiny_run(tmp_path / "run", *words.split(), "rollout.group_size=3", "rollout.max_new_tokens=40")
    offline = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--setenv", "HOME", str(tmp_path)]
    offline += ["--setenv", "OPENAI_API_KEY", "for-the-judge"]
    done = subprocess.run(
        [*offline, sys.executable, "-m", "pepo_launch", "train", *words],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert_exact(run := RunFolder(tmp_path / "run"))
    tokenizer, turns = AutoTokenizer.from_pretrained(run.tokenizer), {}
    for saved in read_rollouts(run.rollouts_file(1)):
        rollout = saved.rollout
        turns.setdefault(rollout.source, set()).add((rollout.episode.turns, rollout.episode.sequences))
        assert rollout.score == 2 * rollout.parts["odd"] and rollout.status == "ok"
        assert rollout.parts["odd"] == len(rollout.response.strip()) % 2
        assert "Be brief." in tokenizer.decode(rollout.prompt_ids)
    assert turns == {"one_turn": {(1, 1)}, "two_turns": {(2, 1)}}
