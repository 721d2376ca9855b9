"""data.selection: the draw on made-up results, and then whole runs."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import stats

from pepo_launch.settings.compose import load_config
from pepo_rl.algorithm.history import chance_of_signal
from pepo_rl.data.corpus import load_corpus
from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.errors import UserError
from pepo_rl.training.selection import Selection
from tests.reference import assert_matches_plain_torch, saved_rows
from tests.tiny import tiny_tokenizer

FUNCTIONS = """
import json
import numpy as np

def easy_first(problems, history, step):
    return np.where(history.visits > 0, history.mean_score + 0.1, 1.0)

def by_tier(problems, step):
    return [problem.tier == step for problem in problems]

def noting(rows, past, now):
    with open(__file__ + ".log", "a") as file:
        print(json.dumps([now, [row.id for row in rows], *(own.tolist() for own in past)]), file=file)
    past.visits[:] = 7
    return np.ones(len(rows))

def short(problems):
    return [1.0]

def negative(history):
    return history.visits - 1

def nothing(history):
    return history.visits

def forgetful(history):
    pass

def mapping(problems):
    return {0: 1}

def raising(problems):
    return problems[0].no_such_column

def greedy(problems, history, step, model):
    pass
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "my.py").write_text(FUNCTIONS)
    return tmp_path / "my.py"


def write(path, count, **columns):
    rows = [
        {"id": f"{path.stem}{n}", "question": f"{path.stem} {n}?", "answer": n}
        | {name: of(n) for name, of in columns.items()}
        for n in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def play(train, scores, steps, *words):
    """The prompts of each step, where `scores(prompt, step)` gives a group's."""
    config = load_config([f"data.train={train}", "data.eval=null", "data.selection=signal", *words])
    corpus = load_corpus(config.data, reward="math", renderer=PromptRenderer(tiny_tokenizer(), None), seed=0)
    selection, drawn = Selection(config, corpus, None), []
    for step in range(1, steps + 1):
        drawn.append(prompts := selection.draw(step, config.rollout.prompts_per_step, 0))
        rollouts = [
            [SimpleNamespace(score=s, reward=s, has_score=True) for s in scores(p, step)] for p in prompts
        ]
        pairs = zip(prompts, rollouts, strict=True)
        selection.record(step, [SimpleNamespace(prompt=p, rollouts=own, replaced=()) for p, own in pairs])
    return drawn


def share(steps, holds):
    return np.mean([holds(prompt) for prompts in steps for prompt in prompts])


def test_the_chance_of_signal_is_the_beta_binomials():
    a, b = np.random.default_rng(0).uniform(0.02, 30, (2, 50))
    for size in (2, 8, 64):
        expected = 1 - stats.betabinom.pmf(0, size, a, b) - stats.betabinom.pmf(size, size, a, b)
        np.testing.assert_allclose(chance_of_signal(a, b, size), expected, atol=1e-9)


@pytest.mark.parametrize("values", [(0, 1), (-1, 1), (0.1, 0.7)])
def test_prompts_that_teach_are_preferred_and_none_is_lost(tmp_path, values):
    def scores(prompt, step):  # a third always fail, and a third always pass, until they change places
        kind = (prompt.index + (step > 150)) % 3
        return 4 * list(values) if kind == 2 else 8 * [values[kind]]

    steps = play(write(tmp_path / "a.jsonl", 90), scores, 300, "rollout.prompts_per_step=8")
    assert all(len({prompt.index for prompt in prompts}) == 8 for prompts in steps)
    assert share(steps[30:150], lambda prompt: prompt.index % 3 == 2) > 0.75
    assert share(steps[240:], lambda prompt: prompt.index % 3 == 1) > 0.75


def test_an_untried_prompt_starts_from_its_source(tmp_path):
    train = f"[{write(tmp_path / 'a.jsonl', 3000)},{write(tmp_path / 'b.jsonl', 3000)}]"
    steps = play(train, lambda prompt, _: 4 * [0, prompt.index < 3000], 30)
    assert share(steps[15:], lambda prompt: prompt.index < 3000) > 0.85
    assert len({prompt.index for prompts in steps for prompt in prompts}) > 500


def test_sources_keep_their_weights(tmp_path):
    a, b = write(tmp_path / "a.jsonl", 50), write(tmp_path / "b.jsonl", 50)
    train = f"[{{path: {a}, weight: 1}}, {{path: {b}, weight: 3}}]"
    for prompts in play(train, lambda prompt, _: 4 * [0, prompt.source == "a"], 10):
        assert Counter(prompt.source for prompt in prompts) == {"a": 8, "b": 24}


def test_a_function_draws_in_proportion_to_its_weights(tmp_path, functions):
    words = f"data.selection={functions}:easy_first", "rollout.prompts_per_step=1"
    steps = play(write(tmp_path / "a.jsonl", 2), lambda prompt, _: [prompt.index], 1200, *words)
    assert share(steps, lambda prompt: prompt.index) == pytest.approx(1.1 / 1.2, abs=0.025)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("short", "not one for each of the 5 training problems"),
        ("negative", "-1.0 for problem a0, not a weight of 0 or more"),
        ("nothing", "0 for every problem"),
        ("forgetful", "returned None"),
        ("mapping", "returned {0: 1}, not one for each"),
        ("raising", "raised AttributeError at line"),
        ("greedy", "can be given only problems, history, step"),
    ],
)
def test_a_wrong_function_is_named(tmp_path, functions, name, cause):
    with pytest.raises(UserError, match=cause):
        play(write(tmp_path / "a.jsonl", 5), None, 1, f"data.selection={functions}:{name}")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("data.selection=signals", "must be uniform, signal or file.py:name"),
        ("method=pespo advantage.function=my.py:f", "would replace method=pespo's tracker"),
        ("data.selection=signal method=sft", "goes by rewards"),
    ],
)
def test_refusals(words, cause):
    with pytest.raises(UserError, match=cause):
        load_config(words.split())


def drawn(run):
    return [
        [row["problem_id"] for row in saved_rows(run, step) if not row["sample"]]
        for step in run.saved_steps()
    ]


def test_a_curriculum_reads_any_column_and_a_weight_of_0_is_never_drawn(train, tmp_path, functions):
    a, b = write(tmp_path / "a.jsonl", 3, tier=lambda _: 1), write(tmp_path / "b.jsonl", 9, tier=lambda _: 2)
    mix = f"data.train=[{{path: {a}, weight: 1}}, {{path: {b}, weight: 1}}]"
    first, second = drawn(train(mix, f"data.selection={functions}:by_tier", "run.steps=2"))
    assert set(first) == {"a0", "a1", "a2"} and len(set(second)) == 4 and {own[0] for own in second} == {"b"}


def test_history_holds_what_the_run_scored(train, tmp_path, functions):
    words = f"data.train={write(tmp_path / 'a.jsonl', 6)}", f"data.selection={functions}:noting"
    train(*words, "run.steps=2")
    run = train(*words, "run.steps=3")
    step, ids, visits, means, last = json.loads((tmp_path / "my.py.log").read_text().splitlines()[-1])
    assert step == 3 and 2 in visits
    for at, name in enumerate(ids):
        seen = {n: [row["score"] for row in saved_rows(run, n) if row["problem_id"] == name] for n in (1, 2)}
        seen = {n: np.mean(scores) for n, scores in seen.items() if scores}
        assert (visits[at], last[at]) == (len(seen), max(seen, default=0))
        weights = [0.5 * 0.5 ** (1 / 20), 1][-len(seen) :]
        assert means[at] == pytest.approx(np.average([*seen.values()], weights=weights) if seen else 0)
    functions.write_text(FUNCTIONS + "\nCHANGED = 1\n")
    train(*words, "run.steps=4", status=2)


def test_a_run_repeats_exactly_after_a_resume_with_refills(train, workshop, capsys):
    words = "data.selection=signal", "rollout.refill_rounds=1", "rollout.group_size=2"
    whole = train(*words, "run.steps=4", name="whole")
    assert "does not show progress" in capsys.readouterr().err
    train(*words, "run.steps=2")
    resumed = train(*words, "run.steps=4")
    assert drawn(resumed) == drawn(whole)
    assert_matches_plain_torch(resumed)
    state = load_file(resumed.checkpoints / "step-000004/tracker.safetensors")
    assert state["visits"].sum() == 16 + sum(line["groups_refilled"] for line in resumed.metrics()) > 16


def test_under_staleness_a_draw_sees_a_fixed_step_and_outlives_a_resume(train, tmp_path, functions):
    words = f"data.selection={functions}:noting", "run.max_staleness=1", "run.steps=4", "checkpoint.keep=9"
    before = drawn(run := train(*words))
    for later in ("step-000003", "step-000004"):
        (run.checkpoints / later).rename(tmp_path / later)
    run.run_file.write_text(run.run_file.read_text().replace('"finished"', '"failed"'))
    assert drawn(train(*words)) == before
    calls = map(json.loads, (tmp_path / "my.py.log").read_text().splitlines())
    assert [(step, max(last)) for step, *_, last in calls] == [(1, 0), (2, 0), (3, 1), (4, 2), (4, 2)]


def test_the_tracker_shares_its_counts(train, tmp_path, functions):
    words = "method=spo", "advantage.first_pass=0", f"data.selection={functions}:noting", "run.steps=2"
    run = train(*words)
    state = load_file(run.checkpoints / "step-000001/tracker.safetensors")
    *_, means, _ = json.loads((tmp_path / "my.py.log").read_text().splitlines()[-1])
    np.testing.assert_allclose(means, state["alpha"] / (state["alpha"] + state["beta"]))
    assert len(set(means)) > 1
