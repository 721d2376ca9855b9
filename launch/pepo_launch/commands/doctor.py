"""pepo doctor [key=value ...]

Proves the install: it builds a tiny model, trains it, resumes it, and checks each stage against plain torch.
Give it a real run's keys, and it uses that run's devices, engine and transports. It needs no network.
It works in a temporary folder where run.dir would be, which on a cluster every node must see.

  pepo doctor
  pepo doctor recipe=qwen3_4b cluster.address=auto run.dir=/shared/runs

Its output is what a bug report needs, and holds no token. The exit status is 1 if a check fails.
"""

import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from pepo_launch.settings.command_line import CommandLine
from pepo_launch.settings.compose import load_config
from pepo_rl.config.schema import Config
from pepo_rl.errors import UserError
from pepo_rl.runs.software import revision, versions
from pepo_rl.system.redaction import redacted

_VARIABLES = ("CUDA_VISIBLE_", "GLOO_SOCKET_", "NCCL_", "OMP_NUM_THREADS", "PEPO_IMAGE", "PYTORCH_")


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return 0
    asked = load_config(CommandLine(argv).words())
    # Before any heavy import, as that is where a broken install fails.
    _show("versions", ", ".join(f"{name} {version}" for name, version in versions().items()))
    _show("revision", revision() or "unknown")
    _show("system", f"{platform.platform()}; /dev/shm holds {_shared_memory()}")
    variables = [
        f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)
    ]
    _show("variables", " ".join(variables) or "none that matter")

    from transformers.utils.logging import disable_progress_bar

    from pepo_launch.doctor.examination import Outcome, examine, try_sandbox
    from pepo_launch.jobs.inputs import find_hardware, model_shape
    from pepo_workers.planning.planner import place
    from pepo_workers.planning.preflight import fit_memory

    hardware, model = find_hardware(asked), None
    _show("devices", ", ".join(_devices()))
    try:
        model = model_shape(asked.model.path) if hardware.gpus else None
    except UserError as error:  # a node with no network may lack it, and then any placement must do
        _show("model", f"not checked, nor whether the run fits in memory: {error}")
    config, placement = place(asked, hardware, model)
    config = replace(config, cluster=replace(config.cluster, share_devices=placement.shared))
    _show("placement", f"{config.cluster.address or config.cluster.mode}: {placement.describe()}")
    _show("engine", f"{config.rollout.engine} in {config.model.dtype}; ZeRO {config.learner.zero_stage}")
    sandbox, needed = try_sandbox(), config.reward.name == "code" and config.reward.sandbox
    if not needed:
        _show("sandbox", sandbox.detail if sandbox.passed else f"missing, for reward=code: {sandbox.detail}")
    first = [sandbox] * needed
    if model:
        try:
            fit_memory(config, placement, hardware, model, config.data.max_prompt_tokens)
            first += [Outcome("memory", True, "the run is estimated to fit")] * config.run.check_memory
        except UserError as error:
            first.append(Outcome("memory", False, str(error)))
    print()

    disable_progress_bar()
    logging.getLogger("pepo_rl.runs.lifecycle").addFilter(_is_error)  # the third step's changes are meant
    folder, failures = _new_folder(config), 0
    try:
        for outcome in chain(first, examine(config, folder)):
            _show(f"{'pass' if outcome.passed else 'FAIL'} {outcome.name}", outcome.detail)
            failures += not outcome.passed
    finally:
        logging.getLogger("pepo_rl.runs.lifecycle").removeFilter(_is_error)
        if not failures:
            shutil.rmtree(folder, ignore_errors=True)
    ending = f"{failures} check(s) failed. The run and its logs are in {folder / 'run'}"
    print(f"\n{ending if failures else 'Every check passed.'}")
    return 1 if failures else 0


def _show(label: str, text: str) -> None:
    print(redacted(f"{label:16}{text}"), flush=True)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _shared_memory() -> str:
    return (
        f"{shutil.disk_usage('/dev/shm').total / 2**30:.2f} GiB" if os.path.isdir("/dev/shm") else "nothing"
    )


def _devices() -> Iterator[str]:
    import torch

    from pepo_rl.system.resources import count_cores

    yield f"{count_cores()} core(s) with {torch.backends.cpu.get_cpu_capability()}"
    yield f"CUDA {torch.version.cuda}" if torch.version.cuda else "torch built without CUDA"
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        yield f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor})"


def _new_folder(config: Config) -> Path:
    """Hidden, so that a real run can still start in that run.dir."""
    wanted = Path(config.run.dir or "runs").expanduser().absolute()
    parent = next(path for path in (wanted, *wanted.parents) if os.path.exists(path))
    try:
        return Path(tempfile.mkdtemp(prefix=".pepo-doctor-", dir=parent))
    except OSError as error:
        raise UserError(f"run.dir: cannot write in {parent}: {error.strerror}") from error
