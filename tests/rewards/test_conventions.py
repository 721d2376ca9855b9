"""A reward gets what its own trainer would give it, and another try where it raises."""

import asyncio
from dataclasses import replace

import pytest

from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Response
from pepo_rl.rewards.custom_reward import CustomReward
from pepo_rl.rewards.requests import Call
from pepo_rl.user_code.loading import load_function
from pepo_rl.user_code.snapshots import snapshot

QUESTION = [{"role": "user", "content": "6 times 7?"}]
PROBLEM = Problem("p", QUESTION, "42", {"prompt": QUESTION, "level": 3})
CALL = {"type": "function", "function": {"name": "scale", "arguments": {"value": 6}}}
TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    *[{"role": "tool", "name": "scale", "content": "42"}] * 2,
    {"role": "assistant", "content": "It is 42"},
]


@pytest.fixture
def verdict(tmp_path):
    def run(source, response=None, problem=PROBLEM, opens_reasoning=False, seconds=4):
        (file := tmp_path / f"mine{len(list(tmp_path.iterdir()))}.py").write_text(source)
        reward = CustomReward(f"{file}:f", {}, 10, seconds)
        call = Call("", problem, "rows", opens_reasoning, [response or Response("42")])
        [result] = (
            asyncio.run(reward.awaited(call))
            if reward.traits.is_async
            else reward(*call[1:3], call[4], call[3])
        )
        return result

    return run


@pytest.mark.parametrize(
    ("parameters", "right"),
    [
        ("model_output, ground_truth", "model_output == ground_truth"),
        ("pred, gold, /", "pred == gold"),
        ("text, correct_answer, strict=True", "text == correct_answer"),
        ("answer, target", "answer == target == '42'"),
        ("prompt, completion, answer", "(prompt, completion, answer) == ('6 times 7?', '42', '42')"),
        ("data_source, solution, ground_truth", "(data_source, solution) == ('rows', ground_truth)"),
        ("answer, problem, label='mine'", "(answer, label) == (problem.answer, 'mine')"),
        ("r, p", "r == p.answer and p.level == 3 and p['id'] in str(p)"),
    ],
)
def test_parameters_get_what_their_names_say(verdict, parameters, right):
    assert verdict(f"def f({parameters}): return {right}").score == 1


def test_the_response_and_the_answer_are_not_swapped(verdict):
    assert verdict("def f(reference, said): return int(said) - int(reference)", Response("50")).score == 8


@pytest.mark.parametrize("body", ["a == b", "str(b) in a", "a in [b]", "repr(b) and a == b"])
def test_a_problem_that_is_taken_for_the_answer_is_an_error(verdict, body):
    result = verdict(f"def f(a, b): return {body}")
    assert result.status == "error" and "name it ground_truth" in result.detail


def test_a_parameter_that_nothing_fills_is_refused(verdict):
    with pytest.raises(UserError, match="missing a required argument: 'rubric'"):
        verdict("def f(response, answer, rubric): ...")


def test_verl_gets_the_whole_episode_and_its_count_of_turns(verdict):
    counts = "def f(solution_str, ground_truth, extra_info): return extra_info['num_turns']"
    assert [verdict(counts, Response("", turns=turns)).score for turns in ((), TURNS)] == [2, 4]
    calls = "def f(solution_str, ground_truth): return solution_str.count('scale')"
    assert verdict(calls, Response("It is 42", turns=TURNS, episode_text="scale")).score == 1
    assert verdict(calls, Response("It is 42", turns=TURNS)).score == 2


def test_verls_batch_form(verdict):
    source = "def f(data_sources, solution_strs, ground_truths, extra_infos):\n"
    assert verdict(source + "    return [solution_strs == ground_truths == ['42']]").score == 1


@pytest.mark.parametrize(
    ("text", "opens", "parsed"),
    [
        ("<think>\nHm.\n</think>\n\n48", False, {"reasoning_content": "Hm.", "content": "48"}),
        ("Hm.</think>48", True, {"reasoning_content": "Hm.", "content": "48"}),
        ("Perhaps 42", True, {"reasoning_content": "Perhaps 42", "content": ""}),
        ("<|channel>thought\nHm.<channel|>48", False, {"reasoning_content": "Hm.", "content": "48"}),
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>48",
            False,
            {"thinking": "Hm.", "content": "48"},
        ),
    ],
)
def test_trl_gets_reasoning_apart_only_with_tools(verdict, text, opens, parsed):
    source = "def f(completions): return [completions[0][-1] == {{'role': 'assistant', **{}}}]"
    response = Response(text, turns=[{"role": "assistant", "content": text}])
    assert verdict(source.format(parsed), response, opens_reasoning=opens).score == 1
    whole = source.format({"content": text})
    assert verdict(whole, replace(response, with_tools=False), opens_reasoning=opens).score == 1


def test_nan_is_no_score_for_trl_alone(verdict):
    assert verdict("def f(completions): return [float('nan')]").status == "unscored"
    assert verdict("def f(completions): return [float('inf')]").status == "error"
    assert verdict("def f(response, problem): return float('nan')").status == "error"


def test_trl_gets_none_only_for_a_column_that_other_rows_have(verdict):
    source = "def f(completions, hint): return [hint == [None]]"
    assert verdict(source, problem=replace(PROBLEM, absent=("hint",))).score == 1
    assert verdict(source).status == "error"


def test_trl_gets_each_episodes_environment(verdict, tmp_path):
    (tmp_path / "env.py").write_text(
        "import threading\nclass Env:\n    def __init__(self): self.lock, self.hits = threading.Lock(), 2\n"
        "    @property\n    def reward(self): return self.hits / 4"
    )
    response = Response("", environment=snapshot(load_function(f"{tmp_path}/env.py:Env", "")()))
    assert verdict("def f(environments, **_): return [e.reward for e in environments]", response).score == 0.5


FLAKY = """
import asyncio
class Refused(Exception): status_code = 429
tries = []
{kind} f(response, problem):
    tries.append(1)
    if len(tries) <= {failures}: raise {error}(len(tries))
    return len(tries)
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    ("error", "failures", "score", "detail"),
    [
        ("Refused", 4, 5, ""),
        ("KeyError", 1, 2, ""),
        ("KeyError", 3, 0, "KeyError in mine0.py, line 7: 3"),
        ("asyncio.CancelledError", 1, 0, "CancelledError in mine0.py, line 7: 1"),
    ],
)
def test_a_call_that_raises_is_tried_again(verdict, monkeypatch, kind, error, failures, score, detail):
    monkeypatch.setattr("pepo_rl.rewards.retries._FIRST_PAUSE", 0.001)
    result = verdict(FLAKY.format(kind=kind, failures=failures, error=error), seconds=60)
    assert (result.score, result.status, result.detail) == (score, "error" if detail else "ok", detail)


def test_a_service_that_stays_busy_gives_its_own_error(verdict):
    result = verdict(FLAKY.format(kind="def", failures=10**6, error="Refused"), seconds=0.3)
    assert result.status == "error" and result.detail.startswith("Refused")
