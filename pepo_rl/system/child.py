"""A subprocess that, with all that it starts, cannot outlive its parent."""

import contextlib
import fcntl
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

from pepo_rl.system.signals import signals_blocked


class Child:
    """Runs in a session of its own, which the terminal's Ctrl-C does not reach."""

    def __init__(self, command: Sequence[str], pass_fds: Sequence[int], **options: Any) -> None:
        held, self._lifeline = os.pipe()
        self._ending, self._ended = threading.Lock(), False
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
        """Ends the whole group and waits for it."""
        with self._ending:
            if self._ended:
                return
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            with contextlib.suppress(ChildProcessError):
                while True:  # grandchildren, where this process adopts orphans
                    os.waitpid(-self.process.pid, 0)
            self._ended = True
            os.close(self._lifeline)


def describe_exit(code: int) -> str:
    return f"exit status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
