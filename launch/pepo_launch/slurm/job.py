"""What train.sbatch runs on a job's first node. The exit status 75 asks the script to requeue the job."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pepo_launch.jobs.process import ends_within, pass_on, training
from pepo_launch.output.endings import exit_status
from pepo_launch.settings.command_line import CommandLine
from pepo_launch.settings.resuming import command_config, run_config
from pepo_launch.slurm.nodes import ray_head
from pepo_launch.sweeps.cells import expand
from pepo_rl.config.schema import Config
from pepo_rl.errors import UNFINISHED, RunError, UserError
from pepo_rl.runs.folder import RunFolder
from pepo_rl.system.signals import stop_requests

_LAST_SECONDS = 10  # of the 30 that Slurm usually leaves between SIGTERM and SIGKILL


def run_job(words: Sequence[str], nodes: int) -> int:
    configs = _configs(words)
    folders = [RunFolder.of(config) for config in configs]
    saved_before = _saved(folders)
    with ExitStack() as stack:
        requests = stack.enter_context(stop_requests())
        if nodes > 1:
            if any(config.cluster.address or config.cluster.mode != "ray" for config in configs):
                raise UserError(
                    f"a job of {nodes} nodes starts a Ray cluster of its own; "
                    "leave out cluster.address and cluster.mode, or ask for one node"
                )
            # Standard output is the script's pipe to the other nodes, so all else goes to standard error.
            to_others = stack.enter_context(open(os.dup(1), "wb", buffering=0))
            os.dup2(2, 1)
            address = stack.enter_context(ray_head(os.environ["PEPO_HEAD_IP"], nodes, to_others))
            words = [*words, f"cluster.address='{address}'"]
        process = stack.enter_context(training(words))
        pass_on(requests, process)
        while not ends_within(process, 0.1):
            # The warning came too late for this step. Leave the script time to requeue the job.
            out_of_time = requests[0] != signal.SIGTERM and signal.SIGTERM in requests
            if out_of_time and not ends_within(process, _LAST_SECONDS):
                process.kill()
    status = process.returncode
    if status == UNFINISHED or (requests and status < 0):
        if _saved(folders) <= saved_before:
            raise RunError(
                "the job was stopped before it saved a new checkpoint, so it does not requeue itself; "
                "if its time ran out, ask for more, or for an earlier warning"
            )
        return UNFINISHED
    return status if status >= 0 else 128 - status


def _configs(words: Sequence[str]) -> list[Config]:
    if not CommandLine(words).multirun:
        return [command_config(words)]
    sweep = expand(words)
    if sweep.launcher:
        raise UserError(
            f"{sweep.launcher[0]} submits jobs of its own; give it to `pepo train -m`, not sbatch"
        )
    return [run_config(cell.words) for cell in sweep.cells]


def _saved(folders: Sequence[RunFolder]) -> set[tuple[Path, str]]:
    """The work that a later job would not have to do again."""
    saved: set[tuple[Path, str]] = set()
    for folder in folders:
        whole = [*folder.checkpoints.glob("step-*"), folder.model, folder.samples(0)]
        saved |= {(path, "") for path in whole if path.exists()}
        saved |= {(path, path.read_text()) for path in [folder.first_pass_file] if path.exists()}
    return saved


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run_job(sys.argv[1:], int(os.environ["SLURM_JOB_NUM_NODES"]))))
