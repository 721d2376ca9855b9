"""One live run per folder, on any file system and from any node.

flock alone does not do: on Lustre it may be missing or hold within one node, and NFS can keep a dead node's.
So the holder also keeps changing a lease file. A contender that cannot see the holder's process watches that
file, timed by its own clock alone, and takes over once it has stood still.

filelock's SoftFileLease differs in two ways that matter: it takes over from a suspended run on the same
host, and it counts a copy of a live run's folder as held.
"""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pepo_rl.errors import RunError, UserError

log = logging.getLogger(__name__)

_BEAT_SECONDS = 3.0
_PATIENCE_SECONDS = 45.0
_LEASE = ".lease-"  # and a number, which a takeover raises

_Leases = dict[int, bytes]


class _Lease:
    def __init__(self, folder: Path, number: int, flocked: bool) -> None:
        """Of contenders for one number, one wins; the others get FileExistsError."""
        self.folder, self.token = folder, uuid.uuid4().hex[:12]
        self._number, self._file = number, folder / f"{_LEASE}{number}"
        holder = _place() | {"pid": os.getpid(), "born": _birth(os.getpid()), "flocked": flocked}
        self._header = (
            json.dumps(holder | {"inode": folder.stat().st_ino, "token": self.token}).encode() + b"\n"
        )
        descriptor = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            with open(descriptor, "wb") as file:
                file.write(self._header + uuid.uuid4().bytes)
        except OSError:
            self._file.unlink()
            raise

    def is_held(self) -> bool:
        leases = _leases(self.folder)
        return max(leases, default=None) == self._number and leases[self._number].startswith(self._header)

    def beat_until(self, done: threading.Event) -> None:
        while not done.wait(_BEAT_SECONDS):
            # In place, which needs no room on a full disk, and never creates what a successor has removed.
            with suppress(OSError), self._file.open("r+b") as file:
                if file.read(len(self._header)) == self._header:
                    file.seek(len(self._header))
                    file.write(uuid.uuid4().bytes)
                    file.flush()
                    os.fsync(file.fileno())

    def release(self) -> None:
        with suppress(OSError):
            if self._file.read_bytes().startswith(self._header):
                self._file.unlink()


_held: list[_Lease] = []


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with (folder / ".lock").open("a") as lock:
        lease, done = _acquire(folder, lock), threading.Event()
        heart = threading.Thread(target=lease.beat_until, args=[done], name="lease", daemon=True)
        _held.append(lease)
        try:
            heart.start()
            yield
        finally:
            done.set()
            _held.remove(lease)
            lease.release()


def check_lease(path: Path) -> str:
    """Call it before changing `path`. Returns the token of this process's lease on it, or "" with none."""
    for lease in list(_held):
        if path.resolve().is_relative_to(lease.folder):
            if not lease.is_held():
                raise RunError(
                    f"another run took over {lease.folder} while this one was suspended or cut off, "
                    "so this one stops and writes nothing more"
                )
            return lease.token
    return ""


def _acquire(folder: Path, lock: IO[str]) -> _Lease:
    in_use = UserError(f"run.dir: another run is using {folder}")
    flocked, found = _flock(lock), _leases(folder)
    alive = _holder_is_alive(found, flocked, folder.stat().st_ino)
    if alive is None:
        log.info(
            "Waiting up to %.0f s to see whether the run that held %s is alive", _PATIENCE_SECONDS, folder
        )
        alive = _changes(folder, found)
        flocked = flocked or _flock(lock)
    if alive:
        raise in_use
    try:
        lease = _Lease(folder.resolve(), max(found, default=0) + 1, bool(flocked))
    except FileExistsError:
        raise in_use from None
    if not lease.is_held():  # others came and went since the leases were read
        lease.release()
        raise in_use
    for number in found:
        (folder / f"{_LEASE}{number}").unlink(missing_ok=True)
    return lease


def _flock(lock: IO[str]) -> bool | None:
    """None where the file system has no such locks."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _holder_is_alive(leases: _Leases, flocked: bool | None, inode: int) -> bool | None:
    """None if that can be known only by watching its lease."""
    if not leases:
        return None if flocked is False else False
    with suppress(ValueError, KeyError, TypeError):  # its holder may have died while writing it
        holder, here = json.loads(leases[max(leases)].partition(b"\n")[0]), _place()
        # In a copy, the holder may be alive, but in the original folder.
        copied = "inode" in holder and holder["inode"] != inode
        if holder["born"] and not copied and all(holder[key] == value for key, value in here.items()):
            born = _birth(holder["pid"])
            if born or not _exists(holder["pid"]):
                return bool(born == holder["born"])
        if holder["kernel"] == here["kernel"] and holder["flocked"] and flocked is not None:
            return not flocked  # another container on this host
    return None


def _changes(folder: Path, before: _Leases) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_BEAT_SECONDS / 4)
        if (now := _leases(folder)) != before:
            return bool(now)  # with none, the holder has ended by itself
    return False


def _leases(folder: Path) -> _Leases:
    """Each is opened afresh, as only that makes NFS ask its server."""
    leases = {}
    for path in folder.glob(f"{_LEASE}*"):
        if (number := path.name.removeprefix(_LEASE)).isdecimal():
            try:
                leases[int(number)] = path.read_bytes()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):  # it has just been removed
                    raise
    return leases


def _place() -> dict[str, object]:
    """Identifies the host and the namespace within which process ids are unique."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        kernel = namespace = uuid.uuid4().hex  # equal to no other
    return {"host": socket.gethostname(), "kernel": kernel, "namespace": namespace}


def _birth(pid: int) -> str | None:
    """In ticks since boot, which tells a process from a later one with its id. None if it cannot be seen."""
    try:
        state, *fields = Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return "ended" if state in "ZX" else fields[18]


def _exists(pid: int) -> bool:
    """/proc may hide another user's processes."""
    try:
        os.getpgid(pid)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
