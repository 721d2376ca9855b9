"""`pepo train` in a process of its own, which gets the signals that are sent to this one."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

# Without -P, a user's random.py in the working folder would shadow the standard library's.
_TRAIN = (sys.executable, "-P", "-m", "pepo_launch", "train")
_PR_SET_PDEATHSIG = 1


@contextmanager
def training(words: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    # In a session of its own the child gets each Ctrl-C once, from here; twice would break off its saving.
    end_with_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM))
    process = subprocess.Popen(
        [*_TRAIN, *words], start_new_session=True, preexec_fn=end_with_parent, **options
    )
    try:
        yield process
    except KeyboardInterrupt:
        while process.poll() is None:
            with suppress(KeyboardInterrupt):
                process.send_signal(signal.SIGINT)
                process.communicate()
        raise


def pass_on(requests: Sequence[int], process: subprocess.Popen[bytes]) -> None:
    """Waits until the process ends, or has been sent the first request to stop."""
    while not ends_within(process, 0.1):
        if requests:
            process.send_signal(requests[0])
            return


def ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
