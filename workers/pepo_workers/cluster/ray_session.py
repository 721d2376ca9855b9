"""Starts or joins Ray so that it contacts nothing. The only module that touches Ray's private names."""

import logging
import secrets
import signal
import site
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pepo_rl.errors import RunError
from pepo_rl.system.redaction import redacted
from pepo_rl.system.signals import signals_blocked
from pepo_workers.cluster.environment import environment

OBJECT_STORE_BYTES = 2 << 30  # only token arrays pass through it
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process

# Ray reads these when it is imported.
DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call after the shutdown would start a stock instance
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it takes SIGTERM for a crash
}


def ray_environment(scratch: Path) -> dict[str, str]:
    """What must be in place before Ray is imported."""
    # Without this file in its HOME, Ray asks cloud metadata addresses where it is, even with usage stats off.
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return DRIVER_ENVIRONMENT | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or 127.0.0.1 is rewritten to the routable address
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_enable_metrics_collection": "0",
        "RAY_worker_niceness": "0",  # at its 15, any other job on the node starves the workers
        "SPT_NOENV": "1",  # or Ray's agents write their titles over the environment that the reaper reads
    }


@contextmanager
def own_head(
    scratch: Path, variables: Mapping[str, str], *, cpus: int, gpus: int | None = None, ip: str | None = None
) -> Iterator[None]:
    """Starts Ray under `ray_environment`'s variables. Unlike `ray start --head`, it posts no report."""
    options = {
        "num_cpus": cpus,
        "num_gpus": gpus,
        "object_store_memory": OBJECT_STORE_BYTES,
        "include_dashboard": False,
        "_temp_dir": str(scratch),
    } | ({"_node_ip_address": ip} if ip else {})
    with ExitStack() as stack:
        stack.enter_context(environment({name: value for name, value in variables.items() if name != "HOME"}))
        redacted("")  # learns the token, which is gone from the environment when an error is printed
        with environment({"HOME": variables["HOME"]}):  # only Ray's own processes get this one
            stack.enter_context(connected(address="local", **options))
        yield


@contextmanager
def connected(**options: Any) -> Iterator[None]:
    import ray

    ray._private.worker._worker_logs_enabled = False  # or it prints its own page on each death
    handler = signal.getsignal(signal.SIGTERM)
    try:
        terminated = False
        with signals_blocked():
            try:
                _init(options | {"log_to_driver": False, "logging_level": logging.ERROR})
            except SystemExit:  # from the SIGTERM handler that Ray puts in place of ours
                terminated = True
            finally:
                signal.signal(signal.SIGTERM, handler)
        if terminated:
            signal.raise_signal(signal.SIGTERM)
        yield
    finally:
        ray.shutdown()


def _init(options: dict[str, Any], tries: int = 3) -> None:
    import ray

    try:
        ray.init(**options)
    except Exception as error:  # Ray gives its parts 30 seconds, which a busy node can miss
        if options["address"] != "local":
            raise
        if tries == 1:
            raise RunError("Ray did not start: " + str(error).strip().partition("\n")[0]) from error
        ray.shutdown()
        _init(options, tries - 1)
