"""reasoning-gym's scorers. Some run the answer as Python, so all of them run in the sandbox."""

import builtins
import contextlib
import json
import re
import secrets
import socket

from pepo_rl.config.reward import RewardConfig
from pepo_rl.records import Problem, Verdict
from pepo_rl.rewards.math.extraction import last_boxes
from pepo_rl.sandbox.sandbox import Failed, Program, Sandbox

_IMPORT_SECONDS = 120
# Run as Python, an answer with none of these can only compute a value.
_MAY_HAVE_EFFECTS = re.compile(rf"""['"_\\]|\.\s*[^\W\d]|[^\x00-\x7f]|\b({"|".join(dir(builtins))})\b""")


class GymReward:
    """Importing the scorers takes seconds, so one sandbox serves until an answer may have altered it."""

    def __init__(self, config: RewardConfig) -> None:
        self._sandbox, self._seconds = Sandbox(config, "a task of reasoning-gym"), config.test_seconds
        self._held = contextlib.ExitStack()
        self._scorer: tuple[Program, socket.socket] | None = None

    def __call__(self, text: str, problem: Problem) -> Verdict:
        _, opened, rest = text.rpartition("<answer>")
        answer = rest.partition("</answer>")[0] if opened else ", ".join(last_boxes(text)) or text
        if not (answer := answer.strip()):
            return Verdict(0.0, "no_answer")
        program, requests = self._scorer = self._scorer or self._start()
        token, spoilt = secrets.token_hex(), True
        try:
            requests.sendall(
                json.dumps([token, answer, problem["task"], problem["pickled"]]).encode() + b"\n"
            )
            signed, _, reply = program.line(self._seconds).decode(errors="replace").partition(" ")
            if signed != token:
                raise Failed("the answer disturbed its scorer")
            score, ran_code = json.loads(reply)
            spoilt = ran_code and bool(_MAY_HAVE_EFFECTS.search(answer))
            return Verdict(float(score >= 1), "ok", parts={"gym_score": score})
        except Failed as failure:  # as with a program, an answer that breaks its scorer is wrong
            return Verdict(0.0, "ok", str(failure), {"gym_score": 0.0})
        finally:
            if spoilt:
                self._held.close()
                self._scorer = None

    def _start(self) -> tuple[Program, socket.socket]:
        ours, theirs = map(self._held.enter_context, socket.socketpair())
        program = self._held.enter_context(self._sandbox.run({"task": "gym"}, peer=theirs))
        program.line(_IMPORT_SECONDS)
        return program, ours
