"""`breakpoint()` in a user's function, as someone at a terminal meets it."""

import subprocess
import sys
import time

import pytest

SOURCE = """
import os

def pause():
    secret = 6 * 7
    breakpoint()

def plain(response, problem):
    pause()
    return 1.0

async def awaited(response, problem):
    import asyncio
    pause()
    await asyncio.sleep(0.1)
    return 1.0

class Game:
    def step(self, text):
        once()

def agent(problem):
    from openai import OpenAI
    once()
    return OpenAI().chat.completions.create(model="m", messages=problem.messages).choices[0].message.content

def once():
    try:
        os.mkdir("paused")
    except FileExistsError:
        return
    pause()
"""


def debug(folder, words, typed, seconds=0.0):
    (folder / "my.py").write_text(SOURCE)
    (folder / "rows.jsonl").write_text('{"question": "Why?", "response": "So."}\n' * 2)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-m", "pepo_launch", *words], cwd=folder, bufsize=0, **pipes
    ) as job:
        said = b""
        while not said.endswith(b"(Pdb) ") and (more := job.stderr.read(1)):
            said += more
        time.sleep(seconds)
        out, rest = job.communicate(typed.encode())
    return job.returncode, out.decode(), (said + rest).decode()


@pytest.mark.parametrize("name", ["plain", "awaited"])
def test_a_reward_takes_input_with_no_timeout_running(tmp_path, name):
    words = "grade", "rows.jsonl", "--reward", f"my.py:{name}", "reward.timeout=0.3"
    status, out, said = debug(tmp_path, words, "p secret\nc\np secret + 1\nc\n", seconds=3)
    assert status == 0 and out.count('"reward": 1.0') == 2 and "42\n" in said and "43\n" in said


@pytest.mark.parametrize(("typed", "cause"), [("q\n", "the debugger was quit"), ("", "got no input")])
def test_quitting_or_having_no_terminal_stops_the_job(tmp_path, typed, cause):
    status, out, said = debug(tmp_path, ["grade", "rows.jsonl", "--reward", "my.py:plain"], typed)
    assert status == 1 and not out and cause in said


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("word", ["rollout.environment=my.py:Game", "rollout.agent=my.py:agent"])
def test_an_episode_waits_too(tmp_path, tiny_run, word):
    words = tiny_run(
        tmp_path / "run",
        word,
        "rollout.tool_timeout=2",
        "rollout.max_new_tokens=400",
        "rollout.prompts_per_step=1",
    )
    status, _, said = debug(tmp_path, ["train", *words], "p secret\nc\n", seconds=4)
    assert status == 0 and "42\n" in said and "fail" not in said, said
