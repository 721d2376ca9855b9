import os
import signal
import subprocess
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor

import psutil
import pytest

from pepo_rl.config.reward import RewardConfig
from pepo_rl.errors import RunError, UserError
from pepo_rl.records import Verdict
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.system.child import Child
from tests.rewards.grading import descendants, is_gone, prompt, rows, wait_until

# It does what the response says.
OBEYS = """
import ctypes, os, subprocess, sys, time
import numpy

def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
    return 1

def reward(response, problem):
    return eval(response)
"""


@pytest.fixture
def obeys(tmp_path):
    (tmp_path / "obeys.py").write_text(OBEYS)
    return f"{tmp_path}/obeys.py:reward"


def custom(function, **settings):
    return RewardPool(RewardConfig(name="custom", function=function, **{"workers": 1} | settings))


@pytest.fixture(scope="module")
def math_pool():
    with RewardPool(RewardConfig(workers=1, timeout=2)) as pool:
        yield pool


def test_edge_cases_in_the_real_worker(math_pool):
    cases = rows("math_edge_cases.jsonl")
    futures = [math_pool.submit(prompt(case["answer"]), case["response"], False) for case in cases]
    assert [future.result().score for future in futures] == [case["correct"] for case in cases]


def test_a_power_tower_is_killed_and_the_next_answer_grades(math_pool):
    tower = math_pool.submit(prompt("2"), r"\boxed{9^{9^{9^{9}}}}", False)
    after = math_pool.submit(prompt("2"), r"\boxed{\sqrt{4}}", False)
    assert (tower.result().score, tower.result().status) == (0, "timeout")
    assert (after.result().score, after.result().status) == (1, "ok")


@pytest.mark.parametrize(
    ("response", "opens_reasoning", "score", "status"),
    [
        (r"\boxed{5}", False, 1, "ok"),
        (r"<think>\boxed{4}</think> \boxed{5}", False, 1, "ok"),
        (r"\boxed{4}</think> \boxed{5}", True, 1, "ok"),
        (r"\boxed{5}</think> \boxed{4}", True, 0, "ok"),
        (r"<think>\boxed{5}</think> I cannot tell.", False, 0, "no_answer"),
        (r"<think>Perhaps \boxed{5}", False, 0, "no_answer"),
        (r"Perhaps \boxed{5}", True, 0, "no_answer"),
        (r"</think> Hm. <think> \boxed{5}", True, 0, "no_answer"),
    ],
)
def test_only_what_follows_the_reasoning_counts(math_pool, response, opens_reasoning, score, status):
    verdict = math_pool.submit(prompt("5", opens_reasoning=opens_reasoning), response, False).result()
    assert (verdict.score, verdict.status) == (score, status)


def test_truncated_responses(math_pool, obeys):
    assert math_pool.submit(prompt("5"), r"\boxed{5}", True).result() == Verdict(0.0, "truncated")
    assert math_pool.submit(prompt(reward=obeys), "0.5", True).result() == Verdict(0.5, "ok")
    with RewardPool(RewardConfig(workers=1, score_truncated=True)) as pool:
        assert pool.submit(prompt("5"), r"\boxed{5}", True).result().score == 1


def test_workers_load_no_torch(math_pool, obeys):
    assert math_pool.submit(prompt("5"), r"\boxed{5}", False).result().score == 1
    question = "'sympy' in sys.modules and 'torch' not in sys.modules"
    assert math_pool.submit(prompt(reward=obeys), question, False).result().score == 1


def test_a_custom_reward_sees_the_whole_problem(obeys):
    response = "len(problem.messages[0]['content'] + problem.id + problem.answer) + problem.level  # <think>"
    with custom(obeys) as pool:
        assert pool.submit(prompt("abc", columns={"level": 100}), response, False).result().score == 114


def test_failures_shift_no_other_verdict(obeys):
    failures = {
        "1 / 0": ("error", "ZeroDivisionError in obeys.py"),
        "sys.exit(0)": ("error", "SystemExit"),
        "os._exit(3)": ("error", "exit status 3"),
        "os.kill(os.getpid(), 9)": ("error", "signal 9"),
        "float('nan')": ("error", "not a finite number"),
        "float('inf')": ("error", "not a finite number"),
        "'1'": ("error", "not a finite number"),
        "[1]": ("error", "not a finite number"),
        "time.sleep(60)": ("timeout", "reward.timeout"),
        "burn(60)": ("timeout", "reward.timeout"),
    }
    with custom(obeys, workers=2, timeout=0.5) as pool:
        pairs = [
            (pool.submit(prompt(), failure, False), pool.submit(prompt(), f"numpy.float32({place})", False))
            for place, failure in enumerate(failures)
        ]
        for place, ((failed, after), (status, detail)) in enumerate(
            zip(pairs, failures.values(), strict=True)
        ):
            assert (failed.result().score, failed.result().status) == (0, status)
            assert detail in failed.result().detail
            assert after.result() == Verdict(place, "ok")


def test_a_worker_killed_in_mid_response_costs_no_verdict(obeys, tmp_path):
    mark = repr(str(tmp_path / "mark"))
    once = f"1 if os.path.exists({mark}) else (os.mkdir({mark}), os.kill(os.getpid(), 9))"
    with custom(obeys) as pool:
        assert pool.submit(prompt("1"), once, False).result() == Verdict(1.0, "ok")


def test_a_worker_that_died_while_idle_costs_no_verdict(obeys):
    with custom(obeys) as pool:
        worker = psutil.Process(int(pool.submit(prompt(), "os.getpid()", False).result().score))
        worker.kill()
        wait_until(lambda: is_gone(worker) and len(worker.threads()) == 1)
        assert pool.submit(prompt(), "2", False).result() == Verdict(2, "ok")


def test_a_replaced_worker_never_scores_with_an_edited_reward(obeys, tmp_path):
    with custom(obeys) as pool:
        (tmp_path / "obeys.py").write_text(OBEYS.replace("eval(response)", "-eval(response)"))
        assert pool.submit(prompt(), "2", False).result() == Verdict(2, "ok")
        with pytest.raises(RunError, match="was edited"):
            pool.submit(prompt(), "os._exit(1)", False).result()
        (tmp_path / "obeys.py").write_text(OBEYS)
        assert pool.submit(prompt(), "2", False).result() == Verdict(2, "ok")


def test_many_threads_may_submit(obeys):
    with custom(obeys, workers=2) as pool, ThreadPoolExecutor(8) as threads:
        futures = threads.map(lambda number: pool.submit(prompt(), str(number), False), range(500))
        assert [future.result().score for future in futures] == list(range(500))


def test_a_slow_start_is_no_timeout(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(1)\ndef reward(response, problem): return 1")
    with RewardPool(RewardConfig(workers=1, timeout=0.2)) as pool:
        assert pool.submit(prompt(reward=f"{tmp_path}/slow.py:reward"), "", False).result().score == 1


def test_waiting_for_a_core_is_no_timeout(obeys):
    core = {min(os.sched_getaffinity(0))}
    with custom(obeys, timeout=0.6) as pool:
        hogs = [Child([sys.executable, "-S", "-c", "while True: pass"], []) for _ in range(4)]
        try:
            for hog in hogs:
                os.sched_setaffinity(hog.process.pid, core)
            response = f"os.sched_setaffinity(0, {core}) or burn(0.3)"  # 1.5 s on a fifth of a core
            assert pool.submit(prompt(), response, False).result() == Verdict(1, "ok")
        finally:
            for hog in hogs:
                hog.kill()


def test_printing_goes_to_stderr(obeys, capfd):
    with custom(obeys) as pool:
        assert pool.submit(prompt(), "print('one') or os.write(1, b'two')", False).result().score == 3
    assert capfd.readouterr() == ("", "one\ntwo")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "there is no file"),
        ("other = 1", "no function named 'reward'"),
        ("import no_such_module", "no_such_module"),
        ("def reward(response): ...", r"must take \(response, problem\)"),
        ("import os; os._exit(7)", "exit status 7"),
    ],
)
def test_a_bad_custom_reward_is_refused_at_once(tmp_path, source, cause):
    if source:
        (tmp_path / "bad.py").write_text(source)
    before = descendants()
    with pytest.raises(UserError, match=cause):
        RewardPool(RewardConfig(), [f"{tmp_path}/bad.py:reward"])
    assert descendants() <= before


def test_close_cancels_and_leaves_no_process(obeys):
    before = descendants()
    with custom(obeys) as pool:
        running, queued = (pool.submit(prompt(), "subprocess.call(['sleep', '60'])", False) for _ in range(2))
        wait_until(lambda: len(descendants() - before) == 2)
        started = descendants() - before
    wait_until(lambda: all(map(is_gone, started)))
    for future in (running, queued):
        with pytest.raises(CancelledError):
            future.result()
    with pytest.raises(RuntimeError, match="closed"):
        pool.submit(prompt(), "1", False)


DRIVER = """
import signal, sys
from tests.rewards.test_pool import custom, prompt
pool = custom(sys.argv[1], timeout=1000)
signal.signal(signal.SIGINT, lambda *_: None)
for response in sys.stdin:
    print(pool.submit(prompt(), response, False).result().score, flush=True)
"""


@pytest.mark.timeout(120)
def test_workers_ignore_ctrl_c_and_die_with_the_driver(obeys, pytestconfig):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", DRIVER, obeys]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, start_new_session=True, **options) as driver:
        try:
            driver.stdin.write("os.getpid()\n")
            worker = driver.stdout.readline()
            os.killpg(driver.pid, signal.SIGINT)
            driver.stdin.write("os.getpid()\n")
            assert driver.stdout.readline() == worker
            # PyDLL keeps the interpreter's lock, as a long multiplication does.
            driver.stdin.write("subprocess.Popen(['sleep', '300']) and ctypes.PyDLL(None).sleep(300)\n")
            wait_until(lambda: len(psutil.Process(driver.pid).children(recursive=True)) == 2)
            started = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()
    wait_until(lambda: all(map(is_gone, started)))
