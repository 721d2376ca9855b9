"""Runs harness.py under bubblewrap, and holds it to its limits."""

import contextlib
import ctypes
import marshal
import os
import select
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

from pepo_rl.config.reward import RewardConfig
from pepo_rl.errors import UserError
from pepo_rl.sandbox.seccomp import compiled_filter
from pepo_rl.system.child import Child, describe_exit
from pepo_rl.system.process_clock import TICK, ProcessClock

_MOST_THREADS = 64
_START_SECONDS = 60
_PR_SET_CHILD_SUBREAPER = 36
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_HOW_TO_GET_ONE = (
    "Install bubblewrap 0.7 or later (apt-get install bubblewrap) and allow user namespaces (in Docker, with "
    "--security-opt seccomp=unconfined --security-opt apparmor=unconfined), or accept the risk of running "
    "the model's programs unconfined with reward.sandbox=false"
)


class Failed(Exception):
    """The model's program is wrong. Any other exception is the verifier's own failure."""


class Program:
    """A running harness. It reports in lines on a socket; its stdout and stderr are files of bounded size."""

    def __init__(self, child: Child, channel: socket.socket, outputs: Sequence[int], limit: int) -> None:
        self.pid = child.process.pid
        self._process = child.process
        self._channel = channel
        self._stdout, self._stderr = outputs
        self._limit = limit
        self._received = bytearray()

    def line(self, seconds: float, beside: "Program | None" = None) -> bytes:
        """Its next line. Time that it spends waiting on the program `beside` it counts."""
        clock, searched = ProcessClock(self.pid, *([beside.pid] if beside else [])), 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched = len(self._received)
            if not self._receive(clock, seconds):
                raise Failed(self.last_words() or "it exited early")
        line = bytes(self._received[:end])
        del self._received[: end + 1]
        return line

    def output(self, seconds: float) -> bytes:
        """What it printed, once it has ended well."""
        clock = ProcessClock(self.pid)
        while self._receive(clock, seconds):
            pass
        while self._process.poll() is None:  # it is about to be gone, unless it closed the socket itself
            with contextlib.suppress(TimeoutExpired):
                self._process.wait(TICK)
            self._check(clock, seconds)
        if os.fstat(self._stdout).st_size >= self._limit:
            raise Failed("it printed more than reward.output_mib")
        if self._process.returncode:
            raise Failed(self.last_words() or describe_exit(self._process.returncode))
        return os.pread(self._stdout, os.fstat(self._stdout).st_size, 0)

    def last_words(self) -> str:
        tail = os.pread(self._stderr, 1000, max(os.fstat(self._stderr).st_size - 1000, 0))
        return tail.decode(errors="replace").strip().rpartition("\n")[2]

    def _receive(self, clock: ProcessClock, seconds: float) -> bool:
        """Waits for more, and is false at the end."""
        waiting = select.poll()
        waiting.register(self._channel, select.POLLIN)
        while not waiting.poll(TICK * 1000):
            self._check(clock, seconds)
        data = self._channel.recv(1 << 20)
        if self._received:  # a trickle of bytes must not keep the clock from being read
            self._check(clock, seconds)
        self._received += data
        if len(self._received) > self._limit:
            raise Failed("it returned more than reward.output_mib")
        return bool(data)

    def _check(self, clock: ProcessClock, seconds: float) -> None:
        if self._process.poll() is None and clock.read() > seconds:
            raise Failed(f"it ran for more than {seconds:g} s")
        if clock.threads > _MOST_THREADS:
            raise Failed(f"it started more than {_MOST_THREADS} threads")


class Sandbox:
    def __init__(self, config: RewardConfig, user: str = "reward=code") -> None:
        self._config = config
        installed = (path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
        self._packages = list(dict.fromkeys(installed))
        self._bwrap = shutil.which("bwrap")
        if config.sandbox and not self._bwrap:
            raise UserError(f"{user} needs a sandbox, and bwrap is not on the PATH. {_HOW_TO_GET_ONE}")
        # bubblewrap leaves an orphan behind, and a container's first process often reaps none.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            with self.run({"task": "script", "code": ""}) as program:
                program.output(_START_SECONDS)
        except (OSError, Failed) as error:
            raise UserError(f"{user} cannot start its sandbox: {error}. {_HOW_TO_GET_ONE}") from None

    @contextlib.contextmanager
    def run(
        self, job: dict[str, Any], stdin: bytes = b"", peer: socket.socket | None = None
    ) -> Iterator[Program]:
        """Yields once the harness is ready, so that starting is neither timed nor blamed on the program."""
        output_limit = self._config.output_mib << 20
        with contextlib.ExitStack() as stack:

            def file(content: bytes = b"") -> int:
                nameless = stack.enter_context(tempfile.TemporaryFile())
                nameless.write(content)
                nameless.seek(0)
                return nameless.fileno()

            ours, theirs = map(stack.enter_context, socket.socketpair())
            links = {"channel": theirs.fileno()} | ({"peer": peer.fileno()} if peer else {})
            limits = {"memory": self._config.memory_mib << 20, "file_size": output_limit}
            job_fd = file(marshal.dumps(job | links | limits | {"packages": self._packages}))
            passed, outputs = [job_fd, *links.values()], [file(), file()]
            if self._config.sandbox:
                passed.append(file(compiled_filter()))
                prefix, folder, harness = self._confinement(passed[-1]), "/tmp", "/harness"
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                prefix, harness = [], str(Path(__file__).parents[2])
            start = f"from pepo_rl.sandbox.harness import main; main({job_fd})"
            child = Child(
                [*prefix, os.path.realpath(sys.executable), "-B", "-P", "-S", "-c", start],
                passed,
                stdin=file(stdin),
                stdout=outputs[0],
                stderr=outputs[1],
                cwd=folder,
                env=_environment(folder, harness),
            )
            stack.callback(child.kill)
            theirs.close()
            if peer:
                peer.close()
            program = Program(child, ours, outputs, output_limit)
            try:
                program.line(_START_SECONDS)
            except Failed as error:
                raise ChildProcessError(str(error)) from None
            yield program

    def _confinement(self, filter_fd: int) -> list[str]:
        # Python may be installed under the user's home, so only its libraries are shown.
        python = [os.path.realpath(sys.executable), *_library_folders(), *self._packages]
        return [
            *(str(self._bwrap), "--unshare-all", "--unshare-user", "--die-with-parent", "--cap-drop", "ALL"),
            *("--uid", "65534", "--gid", "65534", "--hostname", "sandbox", "--seccomp", str(filter_fd)),
            *("--size", str(self._config.output_mib << 20), "--tmpfs", "/tmp", "--chdir", "/tmp"),
            *(word for path in (*_SYSTEM, *python) for word in ("--ro-bind-try", path, path)),
            *("--ro-bind", str(Path(__file__).parent), "/harness/pepo_rl/sandbox"),
            *("--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
        ]


def _library_folders() -> list[str]:
    prefixes = dict.fromkeys([os.path.realpath(sys.base_prefix), sys.base_prefix])
    folders = [os.path.join(prefix, name) for prefix in prefixes for name in ("lib", "lib64")]
    return [folder for folder in folders if not folder.startswith("/usr/") and os.path.isdir(folder)]


def _environment(home: str, harness: str) -> dict[str, str]:
    return {
        "HOME": home,
        "TMPDIR": home,
        "LD_LIBRARY_PATH": os.pathsep.join(_library_folders()),  # $ORIGIN needs /proc, which is not there
        "PYTHONPATH": harness,
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # the same program gets the same verdict
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",  # each arena would reserve 64 MiB of the address space
    }
