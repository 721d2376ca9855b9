import asyncio
import os
import shutil

import psutil
import pytest

from pepo_rl.config import Config, RolloutConfig
from pepo_rl.episodes.workers import CallFailed, Workers
from pepo_rl.errors import RunError
from pepo_rl.system.futures import event_loop

SOURCE = """
import os, pathlib, time

def run(code):
    return eval(code)

def meet(number, count):
    pathlib.Path(f"{number}.here").touch()
    while len(list(pathlib.Path().glob("*.here"))) < count:
        time.sleep(0.1)
    return number
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Makes calls at the same time, and gives each one's output or failure."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text(SOURCE)
    tools = ["my.py:run", "my.py:meet"] + ["python"] * bool(shutil.which("bwrap") or os.environ.get("CI"))
    config = Config(rollout=RolloutConfig(tools=tools))
    before, workers = set(psutil.Process().children(recursive=True)), Workers(config)

    async def one(name, arguments):
        try:
            async with workers.take("tool") as worker:
                return await worker.call(0, "tool", name, arguments)
        except CallFailed as failure:
            return f"{failure.status}: {failure}"

    def together(name, *arguments, seconds=60):
        if name == "python" and name not in tools:
            pytest.skip("bubblewrap is not installed")
        config.rollout.tool_timeout = seconds
        given = [{"code": own} if isinstance(own, str) else own for own in arguments]
        futures = [asyncio.run_coroutine_threadsafe(one(name, own), event_loop()) for own in given]
        return [future.result() for future in futures]

    yield together
    started = set(psutil.Process().children(recursive=True)) - before
    workers.close()
    _, alive = psutil.wait_procs(started, 5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_64_calls_are_under_way_at_once(calls):
    assert calls("meet", *({"number": n, "count": 64} for n in range(64))) == list(map(str, range(64)))


def test_a_call_that_hangs_or_crashes_fails_alone(calls):
    outputs = calls(
        "run", "9**9**9**9", "os._exit(3)", "1 / 0", "time.sleep(0.5) or 4", {"other": 1}, seconds=4
    )
    assert outputs[:4] == [
        "timeout: no result within 4 s",
        "error: its process ended",
        "error: ZeroDivisionError: division by zero",
        "4",
    ]
    assert "unexpected keyword argument 'other'" in outputs[4]


def test_an_output_is_text_of_a_bounded_size(calls):
    assert calls("run", "'x' * 10**8", "{'a': [None, 'é']}", "'a\\ud800'") == [
        "x" * 10_000 + "\n[cut after 10,000 characters]",
        '{"a": [null, "é"]}',
        "a?",
    ]


def test_a_killed_server_is_replaced_unless_its_file_was_edited(calls, tmp_path):
    def kill_all():
        server = psutil.Process(int(calls("run", "os.getppid()")[0]))
        doomed = [server, *server.children()]
        for process in doomed:
            process.kill()
        psutil.wait_procs(doomed, 1)

    kill_all()
    assert calls("run", "1 + 1") == ["2"]
    (tmp_path / "my.py").write_text(SOURCE + "# edited")
    kill_all()
    with pytest.raises(RunError, match="edited while in use"):
        calls("run", "1 + 1")


def test_python_runs_in_the_sandbox(calls, tmp_path):
    programs = "print(2)\n2**70", f"open({str(tmp_path / 'my.py')!r})", "1 +", "print('a')"
    printed, peeking, broken, plain = calls("python", *programs)
    assert (printed, plain) == (f"2\n{2**70}\n", "a\n")
    assert peeking.startswith("error: FileNotFoundError") and broken.startswith("error: SyntaxError")
