"""Runs a sweep's cells in turn, each in a process of its own."""

import ctypes
import logging
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pepo_launch.cells import Cell, expand
from pepo_launch.compose import load_config
from pepo_rl.config import Config
from pepo_rl.data.sources import check_sources
from pepo_rl.errors import RunError, UserError
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.lifecycle import check_resumable, is_finished
from pepo_rl.runs.loggers import check_loggers
from pepo_rl.terminal import printable
from pepo_rl.user_code import source_digest

log = logging.getLogger(__name__)

# Without -P, a user's random.py in the working folder would shadow the standard library's.
_TRAIN = (sys.executable, "-P", "-m", "pepo_launch", "train")
_PR_SET_PDEATHSIG = 1


def run_sweep(words: Sequence[str]) -> int:
    sweep = expand(words)
    finished = [_check(cell) for cell in sweep.cells]
    failed = []
    for number, (cell, skip) in enumerate(zip(sweep.cells, finished, strict=True), 1):
        log.info("Cell %d/%d: %s%s", number, len(finished), cell.name, " is finished already" if skip else "")
        if not skip and (status := _run(cell)):
            failed.append(f"{cell.name} ({f'status {status}' if status > 0 else f'signal {-status}'})")
    print(printable(f"For a table: pepo report {shlex.quote(str(sweep.folder))}"))
    if failed:
        raise RunError(
            f"{len(failed)} of {len(finished)} cells failed, and the same command tries them again: "
            + ", ".join(failed)
        )
    return 0


def _check(cell: Cell) -> bool:
    """Refuses a cell that could not start. Returns whether it is finished."""
    try:
        config = load_config(cell.words)
        check_sources(config.data)
        check_loggers(config)
        return _is_finished(config)
    except UserError as error:
        raise UserError(f"no cell was started, because of {cell.name}: {error}") from error


def _is_finished(config: Config) -> bool:
    from pepo_rl.algorithm.rules import (
        CreditRule,  # these load torch, which a misspelt key should not wait for
    )
    from pepo_workers.inputs import settle

    assert config.run.dir is not None
    folder = RunFolder(Path(config.run.dir).expanduser())
    config, _ = settle(config, trains=True)
    CreditRule(config.credit)
    check_resumable(folder, config, {"credit": source_digest(config.credit.function or config.credit.name)})
    return is_finished(folder, config.run.steps)


def _run(cell: Cell) -> int:
    # In a session of its own the cell gets Ctrl-C once, from here; a second would break off its clean-up.
    end_with_the_sweep = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM))
    process = subprocess.Popen([*_TRAIN, *cell.words], start_new_session=True, preexec_fn=end_with_the_sweep)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        process.wait()
        raise
    if status in (128 + signal.SIGINT, -signal.SIGINT):
        raise KeyboardInterrupt
    return status
