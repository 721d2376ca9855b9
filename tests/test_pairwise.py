"""Every pair of features meets in some run, and each run is replayed with plain torch.

To add a feature, give its values' words in FEATURES, and have `check` see that it took part.
tests/reference.py must know whatever it changes in the gradient.
"""

import random
import statistics
from collections import defaultdict
from itertools import combinations, product

import pytest
import torch
from numpy.testing import assert_allclose

from tests import reference
from tests.folders import run_json
from tests.jobs import on_cpus_or, started
from tests.rollout.talker import SOURCE, save_talker

GROUP_METHODS = ["grpo", "pepo", "pepo_all", "entropy_adv", "top_entropy", "top_proximal"]
TRACKER_METHODS = ["spo", "pespo", "spo_entropy_adv", "spo_top_entropy"]
OBJECTIVES = ["ppo", "gspo", "cispo", "sapo", "dppo", "archer"]
FEATURES = {
    "method": {name: f"method={name} rollout.group_size=4" for name in GROUP_METHODS}
    | {name: f"method={name} advantage.first_pass=0 rollout.prompts_per_step=16" for name in TRACKER_METHODS},
    "loss": {name: f"loss.objective={name}" for name in OBJECTIVES}
    | {"custom": "loss.objective=custom loss.function={workshop}/losses.py:everything loss.args.scale=0.1"},
    "lora": {"": "", "lora": "learner.lora_rank=2 learner.lora_alpha=4"},
    "staleness": {"": "", "stale": "run.max_staleness=1"},
    "tools": {"": "", "tools": "rollout.tools=[{talker}/my.py:add]"},
    "environment": {"": "", "environment": "rollout.environment={talker}/my.py:Echo"},
    "rewards": {
        "": "reward.function={talker}/rewards.py:odd",
        "parts": "reward.function=[{talker}/rewards.py:odd,{talker}/rewards.py:fifths] "
        "reward.weights=[0.5,0.5]",
    },
    "updates": {"": "", "updates": "learner.updates_per_step=2"},
    "ranks": {"": "", "ranks": "learner.workers=2"},
    "resume": {"": "", "resume": ""},
}
COSTLY = {"ranks": 10, "resume": 1}  # what a value adds to a run's time, in runs
COMMON = (
    "model.path={talker}/model rollout.max_new_tokens=60 rollout.max_turns=3 rollout.top_p=1 learner.lr=1e-3"
)
STEPS = 3
REWARDS = """
def odd(response, problem):
    return sum(response.encode()) % 2

def fifths(response, problem):
    return sum(response.encode()) % 5 / 4
"""


def pairs_in(case):
    return set(combinations(sorted(case.items()), 2))


def all_pairs():
    values = [[(feature, value) for value in FEATURES[feature]] for feature in sorted(FEATURES)]
    return {pair for two in combinations(values, 2) for pair in product(*two)}


def covering_cases():
    """A case for each pair of the two widest features, which is the fewest possible, and more if need be."""
    draw, missing, cases = random.Random(0), all_pairs(), []
    widest = sorted(FEATURES, key=lambda feature: -len(FEATURES[feature]))[:2]

    def worth(case):
        return len(pairs_in(case) & missing), -sum(COSTLY.get(value, 0) for value in case.values())

    while missing:
        wide = sorted(pair for pair in missing if all(feature in widest for feature, _ in pair))
        wanted = dict(draw.choice(wide or sorted(missing)))
        tries = [{f: draw.choice(list(values)) for f, values in FEATURES.items()} | wanted for _ in range(60)]
        cases.append(max(tries, key=worth))
        missing -= pairs_in(cases[-1])
    return cases


CASES = covering_cases()


def test_the_cases_cover_every_pair_in_the_fewest_runs():
    assert set().union(*map(pairs_in, CASES)) == all_pairs()
    assert len(CASES) == len(FEATURES["method"]) * len(FEATURES["loss"])


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    (folder / "my.py").write_text(SOURCE)
    (folder / "rewards.py").write_text(REWARDS)
    save_talker(folder / "model")
    return folder


@pytest.mark.long
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(filter(None, case.values())))
def test_a_run_is_what_plain_torch_makes_of_its_rollouts(case, train, tiny_run, workshop, talker, tmp_path):
    text = " ".join([COMMON, *(FEATURES[feature][value] for feature, value in case.items())])
    words = [word.format(workshop=workshop, talker=talker) for word in text.split()]
    if case["resume"]:  # Ray is slow to start, so two ranks resume what one began
        train(*words, "learner.workers=1", "run.steps=1")
    if case["ranks"]:
        on_cpus_or(3)
        with started(tiny_run, tmp_path, *words, f"run.steps={STEPS}") as job:
            assert job.watch() == 0, job.output
        run = job.folder
    else:
        run = train(*words, f"run.steps={STEPS}")
    check(case, run)


def check(case, run):
    replay = reference.assert_matches_plain_torch(run)
    steps = [reference.saved_rows(run, step) for step in range(1, STEPS + 1)]
    tracker = Tracker() if case["method"] in TRACKER_METHODS else None
    for step, rows in enumerate(steps, 1):
        rows = list(map(reference.sampled_only, rows))
        check_credit(case, rows, tracker)
        if tracker:
            tracker.visit(rows, replay.at(step - 1))
        assert {row["policy_version"] for row in rows} <= {step - 1, step - 1 - bool(case["staleness"])}
        if step == 1 or not case["staleness"]:  # a stale response may have met two versions
            assert reference.sampling_error(replay.at(step - 1), steps[step - 1], 0.9).max() < 1e-3

    # Each feature took part.
    metrics, facts = run.metrics(), run_json(run)
    assert max(line["updates"] for line in metrics) == (2 if case["updates"] else 1)
    assert any(line["staleness"] for line in metrics) == bool(case["staleness"])
    assert any(line.get("tool_calls") for line in metrics) == bool(case["tools"])
    assert any(line.get("turns", 1) > 1 for line in metrics) == bool(case["tools"] or case["environment"])
    assert [start["after_step"] for start in facts["starts"]] == ([0, 1] if case["resume"] else [0])
    assert facts["placement"]["learners"] == (2 if case["ranks"] else 1)


def check_credit(case, rows, tracker):
    """From the responses' text to Â."""
    for row in rows:
        total = sum(row["response"].encode())
        assert (
            row["score"]
            == row["reward"]
            == ((total % 2 + total % 5 / 4) / 2 if case["rewards"] else total % 2)
        )
    if tracker:
        values = [tracker.value(row) for row in rows]
        raw = [row["reward"] - v for row, v in zip(rows, values, strict=True)]
        advantages = [(a - statistics.mean(raw)) / (statistics.stdev(raw) + 1e-8) for a in raw]
        successes = [reference.successes([row["score"]], v)[0] for row, v in zip(rows, values, strict=True)]
    else:
        groups = [[row["score"] for row in rows if row["group"] == n] for n in range(rows[-1]["group"] + 1)]
        advantages = [a for scores in groups for a in reference.group_advantages(scores)]
        successes = [success for scores in groups for success in reference.successes(scores)]
    assert_allclose([row["advantage"] for row in rows], advantages, atol=1e-3)
    rows = [row | {"success": success} for row, success in zip(rows, successes, strict=True)]
    expected = reference.token_advantages(case["method"], rows, [row["advantage"] for row in rows], 5)
    for row, credit in zip(rows, expected, strict=True):
        assert_allclose(row["token_advantages"], credit, atol=1e-4, rtol=0)


class Tracker:
    """SPO's counts, with no first pass."""

    def __init__(self):
        self.counts, self.previous = defaultdict(lambda: (0.5, 0.5)), {}

    def value(self, row):
        alpha, beta = self.counts[row["problem_id"]]
        return alpha / (alpha + beta)

    @torch.no_grad()
    def visit(self, rows, model):
        for row in rows:
            drift, problem = 0, row["problem_id"]
            if old := self.previous.get(problem):
                drift = (reference.scores_of(model, old, 0.9)[0] - torch.tensor(old["logprobs"])).abs().mean()
            rho = min(max(2 ** (-float(drift) / 0.06), 0.875), 0.96)
            alpha, beta = self.counts[problem]
            self.counts[problem] = rho * alpha + row["score"], rho * beta + 1 - row["score"]
            self.previous[problem] = row
