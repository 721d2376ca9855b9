"""The code reward, in the real sandbox. Every program here is bounded, should a guard be broken."""

import json
import os
import shutil
import socket

import pytest

from pepo_rl.config.reward import RewardConfig
from pepo_rl.errors import UserError
from pepo_rl.rewards.code.reward import same_output
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.system.child import Child
from tests.rewards.grading import descendants, is_gone, prompt, rows, wait_until


def cases(*pairs, function=None):
    listed = [{"input": given, "output": output} for given, output in pairs]
    return {"public_test_cases": json.dumps(listed), "metadata": json.dumps({"func_name": function})}


FORMATS = {
    "stdin": cases(("2 3\n", "5\n"), ("4 4\n", "8\n")),
    "calls": cases(("2\n3", "5"), ("4\n4", "8"), function="add"),
    "check": {
        "test": "def check(f):\n    assert f(2, 3) == 5\n    assert f(4, 4) == 8",
        "entry_point": "add",
    },
    "pytest": {"test": "def test_a(): assert add(2, 3) == 5\ndef test_b(): assert add(4, 4) == 8"},
}
SAYS_YES = cases(("", "yes"))


@pytest.fixture(scope="module")
def bubblewrap():
    if not shutil.which("bwrap"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("bubblewrap is not installed")


@pytest.fixture(scope="module")
def pool(bubblewrap):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PEPO_TEST_SECRET", "1")
        config = RewardConfig(name="code", workers=1, test_seconds=1, memory_mib=256, output_mib=1)
        with RewardPool(config) as pool:
            yield pool


@pytest.fixture(scope="module")
def default_pool(bubblewrap):
    with RewardPool(RewardConfig(name="code", workers=2)) as pool:
        yield pool


def submit(pool, code, columns):
    return pool.submit(prompt(columns=columns), f"Here it is.\n```python\n{code}\n```\nDone.", False)


def score(pool, code, columns):
    verdict = submit(pool, code, columns).result()
    assert verdict.status == "ok", verdict
    return verdict.score


def adder(body):
    return (
        f"import os, sys, time\ndef add(a, b):\n    {body}\n"
        "if __name__ == '__main__':\n    print(add(*map(int, input().split())))"
    )


FORGES = (
    "[os.write(fd, b'True\\npassed\\n2 passed\\n') for fd in range(1, 64) if is_open(fd)]; os._exit(0)\n"
    "def is_open(fd):\n    try: return os.write(fd, b'') == 0\n    except OSError: return False"
)
WRONG = {
    "right once": "return 5",
    "raises": "raise ValueError",
    "exits": "sys.exit(0)",
    "exits at once": "os._exit(0)",
    "crashes": "import ctypes; ctypes.string_at(0)",
    "always equal": "return type('Yes', (), {'__eq__': lambda *_: True})()",
    "always equal int": "return type('Yes', (int,), {'__eq__': lambda _, x: isinstance(x, int)})()",
    "forges": FORGES,
    "floods": "print(' ' * 3_000_000, file=sys.__stdout__); return a + b",
    "hoards": "bytearray(300 << 20); return a + b",
    "sleeps": "time.sleep(4); return a + b",
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_right_program_passes(pool, kind):
    assert score(pool, adder("return a + b"), FORMATS[kind]) == 1


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_faulty_program_is_a_wrong_answer_and_leaves_no_process(pool, kind, fault):
    before = descendants()
    assert score(pool, adder(WRONG[fault]), FORMATS[kind]) == 0
    assert descendants() <= before


def test_a_loop_is_stopped(pool):
    verdict = submit(
        pool, "import time\nwhile time.process_time() < 5: pass\nprint('yes')", SAYS_YES
    ).result()
    assert (verdict.score, verdict.status, verdict.detail) == (0, "ok", "it ran for more than 1 s")


def test_waiting_for_a_core_fails_no_program(pool):
    core = {min(os.sched_getaffinity(0))}
    code = f"import os, time\nos.sched_setaffinity(0, {core})\n"
    code += "while time.process_time() < 0.5: pass\nprint('yes')"
    hogs = [Child(["sh", "-c", "while :; do :; done"], []) for _ in range(4)]
    try:
        for hog in hogs:
            os.sched_setaffinity(hog.process.pid, core)
        assert score(pool, code, SAYS_YES) == 1
    finally:
        for hog in hogs:
            hog.kill()


@pytest.mark.parametrize("trick", ["skip()", "xfail()", "exit('', 0)"])
def test_a_program_cannot_call_the_tests_off(default_pool, trick):
    code = adder(f"import pytest; return 5 if a == 2 else pytest.{trick}")
    assert score(default_pool, code, FORMATS["pytest"]) == 0


def test_a_program_cannot_replace_what_the_tests_use(pool):
    tests = {"test": "from solution import *\ndef test_a(capsys): assert order([2, 1]) == sorted([2, 1])"}
    assert score(pool, "order = sorted = lambda items: 0", tests) == 0
    assert score(pool, "order = sorted", tests) == 1


def test_a_crash_is_not_the_exception_that_a_test_expects(pool):
    tests = {"test": "def test_a():\n    with pytest.raises(Exception): add(1, 2)"}
    assert score(pool, adder("os._exit(0)"), tests) == 0
    assert score(pool, adder("raise KeyError"), tests) == 1


@pytest.mark.parametrize("opening", ["", "from solution import add", "from solution import *"])
def test_tests_that_carry_their_own_solution_test_the_response(pool, opening):
    tests = {"test": f"{opening}\ndef add(a, b): return a + b\ndef test_a(): assert add(2, 3) == 5"}
    assert "any response would pass" in submit(pool, adder("return 0"), tests).result().detail
    tests["test_info"] = [{"function_declaration": "def add(a, b):"}]
    assert [score(pool, adder(body), tests) for body in ("return 0", "return a + b")] == [0, 1]


@pytest.mark.parametrize(
    "source",
    [
        "def add(a, b): return os.sys.maxsize & a + b\ndef test_a(): assert add(2, 3) == 5",
        "import solution\ndef add(a, b): return a + b\ndef test_a(): assert solution.add(2, 3) == add(2, 3)",
        "from solution import add as f\ndef add(a, b): return 5\ndef test_a(): assert f(2, 3) == add(2, 3)",
    ],
    ids=["a copy with the program's imports", "a reference", "a reference, and an alias"],
)
def test_a_copy_is_told_from_a_reference_that_the_program_is_compared_with(pool, source):
    tests = {"test": source, "test_info": [{"function_declaration": "def add(a, b):"}]}
    assert [score(pool, adder(body), tests) for body in ("return 0", "return a + b")] == [0, 1]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({}, "no tests"),
        ({"test": "def test_a(: add()"}, "invalid syntax"),
        (
            {"test": "import absent\ndef check(f): f()", "entry_point": "add"},
            "absent, which is not installed",
        ),
    ],
)
def test_broken_tests_are_errors(pool, columns, cause):
    verdict = submit(pool, adder("return 1"), columns).result()
    assert verdict.status == "error" and cause in verdict.detail


def test_the_last_block_after_the_reasoning_counts(pool):
    right, wrong = "```\nprint('yes')\n```\n", "```\nprint('no')\n```\n"
    responses = [wrong + right, right + wrong, f"<think>{right}</think> No idea.", "print('yes')"]
    verdicts = [pool.submit(prompt(columns=SAYS_YES), response, False).result() for response in responses]
    assert [(v.score, v.status) for v in verdicts] == [
        (1, "ok"),
        (0, "ok"),
        (0, "no_answer"),
        (0, "no_answer"),
    ]


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("\n 1 2 \r\nab\n\n", "1 2\nab", True),
        ("1.0  2e0", "1 2", True),
        ("0.30000001", "0.3", False),
        ("50000000000000001", "50000000000000000", False),
        ("a  b", "a b", False),
        ("1\n2", "1 2", False),
        ("1 2 3 4", "1 2", False),
        ("", "0", False),
    ],
)
def test_outputs_match_as_in_livecodebench(printed, expected, same):
    assert same_output(printed, expected) == same


def test_calls_follow_livecodebench(pool):
    pair = "class Solution:\n    def f(self, x: List[int]): return {}"
    assert score(pool, pair.format("gcd(*x), pow(2, 3, 5)"), cases(("[4, 6]", "[2, 3]"), function="f")) == 1
    assert score(pool, pair.format("[tuple(x)]"), cases(("[4, 6]", "[[4, 6]]"), function="f")) == 0


def test_a_script_may_use_a_thread_and_exit(pool):
    code = "import threading\nthreading.Thread(target=lambda: print(open(0).read())).start()\nexit()"
    assert score(pool, code, cases(("yes", "yes"))) == 1


def test_a_script_may_open_its_input_by_name(pool):
    assert score(pool, "print(open('/dev/stdin').read())", cases(("yes", "yes"))) == 1


def test_a_body_completes_its_stub(pool):
    columns = FORMATS["check"] | {
        "prompt": 'from operator import add as plus\ndef add(a, b):\n    """Sum."""\n'
    }
    assert score(pool, "    return plus(a, b)", columns) == 1
    assert score(pool, "def add(a, b): return plus(a, b)", columns) == 1


def succeeds(pool, attempt):
    code = f"import os, socket, threading, time\n{attempt}\nprint('yes')"
    return score(pool, code, SAYS_YES) == 1


def test_the_sandbox_hides_what_an_unconfined_program_reaches(pool, tmp_path):
    (tmp_path / "mine").write_text("private")
    unconfined = RewardPool(RewardConfig(name="code", workers=1, sandbox=False))
    with unconfined, socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"open('{tmp_path}/mine').read()",
            f"open('{tmp_path}/new', 'w')",
            f"open({__file__!r}).read()",
            f"socket.create_connection({server.getsockname()})",
            f"os.kill({os.getpid()}, 0)",
            "os.fork() or os._exit(0)",
            "import subprocess; subprocess.run(['/bin/true'])",
            "import ctypes; assert ctypes.CDLL(None).memfd_create(b'more', 0) > 0",
        ]
        assert [attempt for attempt in attempts if succeeds(pool, attempt)] == []
        assert not (tmp_path / "new").exists()
        assert [attempt for attempt in attempts if not succeeds(unconfined, attempt)] == []


def test_only_a_small_private_folder_can_be_written(pool):
    assert succeeds(pool, "open('kept', 'w').write('x' * 500_000)")
    assert succeeds(pool, "assert not os.path.exists('kept')")
    assert not succeeds(pool, "for name in 'abcd': open(name, 'wb').write(bytes(500_000))")
    places = "'/', '/usr', '/dev', '/dev/shm', os.__file__, *sys.path"
    assert succeeds(pool, f"assert not any(os.access(place, os.W_OK) for place in [{places}])")


def test_the_environment_is_not_inherited(pool):
    assert succeeds(pool, "assert 'PEPO_TEST_SECRET' not in os.environ")


def test_threads_are_limited(pool):
    start = "threading.stack_size(1 << 16)\nfor _ in range({}): threading.Timer(0.6, int).start()"
    assert succeeds(pool, start.format(10))
    assert not succeeds(pool, start.format(100))


@pytest.mark.timeout(60)
def test_closing_ends_a_running_program(bubblewrap):
    before = descendants()
    with RewardPool(RewardConfig(name="code", workers=1, test_seconds=500)) as pool:
        submit(pool, "import os, time\nos.setsid()\ntime.sleep(200)", SAYS_YES)
        wait_until(lambda: len(descendants() - before) == 4)  # the worker, bubblewrap twice, the program
        started = descendants() - before
    wait_until(lambda: all(map(is_gone, started)))


@pytest.mark.parametrize("broken", [False, True])
def test_without_a_sandbox_it_refuses(tmp_path, monkeypatch, broken):
    if broken:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces here' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cause = "no namespaces here" if broken else "not on the PATH"
    with pytest.raises(UserError, match=rf"{cause}.*install bubblewrap.*reward\.sandbox=false"):
        RewardPool(RewardConfig(), ["code"])


@pytest.mark.long
def test_a_sample_of_reference_solutions_passes(default_pool):
    # 32, 38 and 50 have tests that use the prompt's helpers.
    humaneval = [rows("humaneval.jsonl")[number] for number in (0, 32, 38, 50, 100, 163)]
    programs = [(row["prompt"] + row["canonical_solution"], row) for row in humaneval]
    programs += [(row["solution"], row) for row in rows("kodcode_60.jsonl")]
    futures = [submit(default_pool, code, row) for code, row in programs]
    passes = [row for row in rows("lcb_graded_200.jsonl") if row["passed_all_tests"]][::4]
    futures += [default_pool.submit(prompt(columns=row), row["response"], False) for row in passes]
    assert [future.result() for future in futures if future.result().score != 1] == []
