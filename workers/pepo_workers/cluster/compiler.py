"""Triton builds a small C module before its first kernel, on each node with a GPU."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterable

from pepo_rl.errors import UserError

log = logging.getLogger(__name__)


def missing_for_triton() -> str | None:
    """What this node lacks. It looks for the compiler and the headers where Triton does."""
    node, named = socket.gethostname(), os.environ.get("CC")
    compiler = shutil.which(named) if named is not None else shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        remedy = "install gcc, or name one in CC" if named is None else f"CC={named} names no program"
        return f"{node} has no C compiler; {remedy}"
    include = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-fsyntax-only", f"-I{include}", "-x", "c", "-"]
    tried = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True)
    if not tried.returncode:
        return None
    error = next((line for line in tried.stderr.splitlines() if "error" in line), tried.stderr.strip())
    headers = f"python3.{sys.version_info.minor}-dev"
    return f"{compiler} on {node} cannot compile Python.h ({error}); install {headers} and build-essential"


def check_compilers(engine: str, missing: Iterable[str | None]) -> None:
    """`missing` has each node's answer. Our own kernels have twins in plain torch, but vLLM's have none."""
    if not (fault := next(filter(None, missing), None)):
        return
    if engine == "vllm":
        raise UserError(f"vLLM on a GPU needs Triton to build its kernels, but {fault}")
    log.warning("Triton cannot build its kernels, so slower ones of plain torch are used: %s", fault)
