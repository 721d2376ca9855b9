"""Runs inside the sandbox: sets the limits, says that it is ready, and runs the model's program.

It starts once per test case, so it imports little. Beside a program it never holds an expected output.
"""

import json
import marshal
import resource
import site
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# LiveCodeBench's preamble, in its order: later names hide earlier ones, so `pow` is the built-in.
_MODULES = (
    "string re datetime collections heapq bisect copy math random statistics itertools functools operator"
)
_PREAMBLE = "".join(
    [f"from {name} import *\n" for name in f"{_MODULES} io sys json builtins typing".split()]
    + [f"import {name}\n" for name in f"{_MODULES} io sys json".split()]
    + ["sys.setrecursionlimit(50_000)\n", "sys.set_int_max_str_digits(50_000)\n"]
)


def main(job_fd: int) -> None:
    with open(job_fd, "rb") as file:
        job = marshal.loads(file.read())
    sys.path += job["packages"]
    site.setquit()
    limits = {
        resource.RLIMIT_AS: job["memory"],
        resource.RLIMIT_FSIZE: job["file_size"],
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (limit, limit))
    channel = open(job["channel"], "wb", closefd=False)  # noqa: SIM115  (it lasts as long as the process)

    def report(line: str = "ready") -> None:
        channel.write(line.encode(errors="backslashreplace") + b"\n")
        channel.flush()

    if job["task"] == "tests":
        from pepo_rl.sandbox.harness_tests import run_tests

        run_tests(job, report)
    else:
        tasks = {"script": _run_script, "calls": _run_calls, "serve": _serve, "gym": _score_answers}
        tasks[job["task"]](job, report)


def _module(name: str, *sources: str) -> ModuleType:
    sys.modules[name] = module = ModuleType(name)
    for source in sources:
        exec(compile(source, "solution.py", "exec"), vars(module))
    return module


def _run_script(job: dict[str, Any], report: Callable[..., None]) -> None:
    module = _module("__main__", _PREAMBLE)
    vars(module)["open"] = _open
    report()
    exec(compile(job["code"], "solution.py", "exec"), vars(module))


def _open(file: Any, *args: Any, **kwargs: Any) -> Any:
    """/dev/stdin is a link into /proc, which the sandbox lacks."""
    return open(0 if file == "/dev/stdin" else file, *args, **kwargs)


def _run_calls(job: dict[str, Any], report: Callable[..., None]) -> None:
    module = _module("solution", _PREAMBLE)
    report()
    exec(compile(job["code"], "solution.py", "exec"), vars(module))
    function = getattr(module.Solution() if hasattr(module, "Solution") else module, job["function"])
    for arguments in job["inputs"]:
        result = function(*map(json.loads, arguments.strip().split("\n") if arguments.strip() else []))
        result = list(result) if isinstance(result, tuple) else result
        encoded = json.dumps(result, default=_numpy_value)
        if json.loads(encoded) != result:  # a tuple inside a list, say, which JSON would make right
            raise TypeError(f"the result {result!r:.100} is not made of JSON's types")
        report(encoded)


def _numpy_value(value: Any) -> Any:
    if type(value).__module__ != "numpy":
        raise TypeError(f"the result holds a {type(value).__name__}")
    return value.tolist()


def _serve(job: dict[str, Any], report: Callable[..., None]) -> None:
    from pepo_rl.sandbox.remote_calls import Peer
    from pepo_rl.sandbox.surroundings import OfTheProgram

    report()
    surroundings = OfTheProgram(job["uses_files"])
    tests = Peer(job["peer"], surroundings, is_program=False)
    try:
        module = _module("solution", *job["sources"])
    except BaseException:
        sys.stderr = sys.__stderr__  # for the verdict's detail
        raise
    surroundings.printed()  # no test would see what an import prints
    tests.offer(module)


def _score_answers(job: dict[str, Any], report: Callable[..., None]) -> None:
    report()
    import base64
    import pickle

    import reasoning_gym

    scorers: dict[str, Callable[..., float]] = {}
    events: set[str] = set()
    sys.addaudithook(lambda event, _: events.add(event))
    report()
    with open(job["peer"], "rb") as requests:
        for token, answer, task, pickled in map(json.loads, requests):
            if task not in scorers:
                scorers[task] = reasoning_gym.get_score_answer_fn(task)
            entry = pickle.loads(base64.b64decode(pickled))
            # The scorer of game_of_life_halting does.
            pays_for_anything = _scored(scorers[task], "no idea", entry) >= 1
            events.clear()
            score = _scored(scorers[task], answer, entry)
            if pays_for_anything:
                score = float(answer.casefold() == str(entry["answer"]).casefold())
            report(f"{token} {json.dumps([score, 'exec' in events])}")


def _scored(scorer: Callable[..., float], answer: str, entry: dict[str, Any]) -> float:
    try:
        return float(scorer(answer, entry))
    except Exception:  # some let a malformed answer's error through
        return 0.0
