"""A subprocess that, with all that it starts, cannot outlive its parent."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pepo_rl.system.signals import signals_blocked


class Child:
    """Runs in a session of its own, which the terminal's Ctrl-C does not reach."""

    def __init__(self, command: Sequence[str], pass_fds: Sequence[int], **options: Any) -> None:
        held, self._lifeline = os.pipe()
        try:
            with signals_blocked():
                self.process = subprocess.Popen(
                    command, pass_fds=[*pass_fds, held], start_new_session=True, **options
                )
            # When our end of the pipe closes, however we die, the kernel kills the child's process group.
            # A watchdog thread in the child would not run during a long call into C.
            fcntl.fcntl(held, fcntl.F_SETOWN, -self.process.pid)
            fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(held, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(held)

    def kill(self) -> None:
        """Ends the whole group and waits for it. Call it once."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        with contextlib.suppress(ChildProcessError):
            while True:  # grandchildren, where this process adopts orphans
                os.waitpid(-self.process.pid, 0)
        os.close(self._lifeline)


def start_module(module: str, folder: Path) -> tuple[Child, socket.socket]:
    """A process for the user's code, and a socket to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        ours.setblocking(True)  # whatever default timeout another library has set
        theirs.setblocking(True)
        child = Child(
            [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())],
            [theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # the user's print() stays out of the command's own output
            cwd=folder,
            env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    return child, ours


def inherited_socket() -> int:
    """In the process that `start_module` started, its end of the socket."""
    with contextlib.suppress(OSError):  # short of memory, the kernel should take it, and not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(int(sys.argv[1]), False)
    return int(sys.argv[1])


def describe_exit(code: int) -> str:
    return f"exit status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
