"""The environment of a worker's process."""

import ctypes
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import psutil

# By default malloc hands each large tensor's pages back to the kernel, and faults them in again for the next.
_MALLOC = ("hugetlb=1", "mmap_max=0", "arena_max=1", f"trim_threshold={1 << 34}")
CPU_WORKER = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC)}

_LONGEST_TEMP_PATH = 20  # Ray adds about 70 characters, and a socket's path holds 107


def keep_freed_memory() -> None:
    """As much of `CPU_WORKER` as a running process can take."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(-4, 0)  # M_MMAP_MAX
    mallopt(-1, -1)  # M_TRIM_THRESHOLD: never


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Private to this job, for sockets and rendezvous files."""
    folder = tempfile.mkdtemp(prefix="pepo-", dir=_short_temp())
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _short_temp() -> str:
    return folder if len(folder := tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"


def worker_environment(device: str, scratch: Path) -> dict[str, str]:
    """For a job on one machine."""
    return {
        "DS_ACCELERATOR": device,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_RPC_BASE_PATH": str(scratch),
        # vLLM, Triton and DeepSpeed write caches there, and fail where they cannot.
        "HOME": str(Path.home() if os.access(Path.home(), os.W_OK) else scratch),
    }


def node_environment(address: str) -> dict[str, str]:
    """What a worker lacks, on the node that Ray knows by this address. What is set already stands."""
    values = {"VLLM_HOST_IP": address, "VLLM_RPC_BASE_PATH": _short_temp()}
    for interface, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):  # a host's name often resolves to loopback
            values |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    values = {name: value for name, value in values.items() if name not in os.environ}
    if not os.access(Path.home(), os.W_OK):
        values["HOME"] = tempfile.mkdtemp(prefix="pepo-home-")
    return values


def compile_caches() -> dict[str, str]:
    """On the node's own disk: in a shared home, the workers of all nodes race for each file."""
    folder = Path(_short_temp(), f"pepo-cache-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # it will hold code
        folder = Path(tempfile.mkdtemp(prefix="pepo-cache-"))
    caches = {"TRITON_CACHE_DIR": "triton", "VLLM_CACHE_ROOT": "vllm"}
    return {name: str(folder / own) for name, own in caches.items() if name not in os.environ}


def chosen_threads() -> str | None:
    """The user's OMP_NUM_THREADS. Ray sets one for a submitted job, so there only its runtime_env counts."""
    job = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    variables = json.loads(job).get("runtime_env", {}).get("env_vars", {}) if job else os.environ
    return variables.get("OMP_NUM_THREADS")


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def redirect_output(path: Path) -> None:
    """At the level of file descriptors, which catches compiled code and child processes too."""
    with path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
