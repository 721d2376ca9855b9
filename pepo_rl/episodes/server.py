"""The process that imports the tools and the environment, and the workers that it forks."""

import ast
import asyncio
import contextlib
import inspect
import json
import os
import pickle
import random
import reprlib
import signal
import socket
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from pepo_rl.config import Config
from pepo_rl.episodes.tools import episode_digests, load_environment, load_tools
from pepo_rl.errors import UserError
from pepo_rl.rewards.sandbox import Failed, Sandbox
from pepo_rl.system.child import inherited_socket
from pepo_rl.system.redaction import redacted
from pepo_rl.user_code.loading import finite_number

TOOL_CHARACTERS = 10_000
_MESSAGE_CHARACTERS = 1_000_000


class _Calls:
    def __init__(self, config: Config) -> None:
        self._tools, self._environment = load_tools(config.rollout), load_environment(config.rollout)
        if "python" in config.rollout.tools:
            sandbox = Sandbox(config.reward, "the tool python")
            self._tools["python"] = partial(_run_python, sandbox, config.rollout.tool_timeout)

    def serve(self, connection: socket.socket) -> None:
        self._runner = asyncio.Runner()  # one loop for all calls, as a client may be bound to it
        with connection.makefile("rb") as requests, contextlib.suppress(EOFError, ConnectionError):
            while True:
                seed, method, *arguments = pickle.load(requests)
                _seed(seed)
                try:
                    reply = "", getattr(self, method)(*arguments)
                except BaseException as error:
                    reply = _cause(error, placed=method != "tool"), None
                connection.sendall(json.dumps(reply).encode() + b"\n")

    def tool(self, name: str, arguments: dict[str, Any]) -> str:
        result = self._settled(self._tools[name](**arguments))
        text = (
            json.dumps(result, ensure_ascii=False, default=str)
            if isinstance(result, dict | list)
            else str(result)
        )
        return _cut(text, TOOL_CHARACTERS)

    def begin(self, problem: Any) -> None:
        self._instance = self._environment(problem)

    def step(self, text: str) -> str | None:
        reply = self._settled(self._instance.step(text))
        if not isinstance(reply, str | None):
            raise Failed(f"step returned {reprlib.repr(reply)}, not text or None")
        return reply and _cut(reply, _MESSAGE_CHARACTERS)

    def reward(self) -> float | None:
        score = self._settled(self._instance.reward())
        if score is not None and finite_number(score) is None:
            raise Failed(f"reward returned {reprlib.repr(score)}, not a finite number or None")
        return finite_number(score)

    def _settled(self, result: Any) -> Any:
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def _run_python(sandbox: Sandbox, seconds: float, code: str) -> str:
    """A last line that is an expression is printed, as in a notebook."""
    tree = ast.parse(code)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        last.value = ast.Call(ast.parse("sys.displayhook", mode="eval").body, [last.value], [])
    with sandbox.run({"task": "script", "code": ast.unparse(tree)}) as program:
        return program.output(seconds).decode(errors="replace")


def _seed(seed: int) -> None:
    """Or every fork would draw the same numbers, and no run would repeat."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _cause(error: BaseException, *, placed: bool) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    place = f" in {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if placed and frames else ""
    cause = str(error) if isinstance(error, Failed) else f"{type(error).__name__}{place}: {error}"
    return redacted(_cut(cause, 300))


def _cut(text: str, most: int) -> str:
    text = text if len(text) <= most else f"{text[:most]}\n[cut after {most:,} characters]"
    return text.encode(errors="replace").decode()


def _serve(control: socket.socket) -> None:
    with control.makefile("rb") as requests:
        config = pickle.load(requests)
    try:
        calls = _Calls(config)
        control.sendall(pickle.dumps(episode_digests(config.rollout)))
    except UserError as error:
        return control.sendall(pickle.dumps(error))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps them
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            connection.set_inheritable(False)
            if not (pid := os.fork()):
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    control.close()
                    calls.serve(connection)
                finally:
                    os._exit(0)
        control.sendall(str(pid).encode())


if __name__ == "__main__":
    _serve(socket.socket(fileno=inherited_socket()))
