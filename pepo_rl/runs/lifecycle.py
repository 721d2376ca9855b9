"""Claims a run folder, and records how each start of the run began and ended."""

import errno
import logging
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import yaml

from pepo_rl.config import Config
from pepo_rl.errors import RunError, UserError
from pepo_rl.runs.changes import find_changes, fingerprints_in
from pepo_rl.runs.checkpoints import saved_checkpoints
from pepo_rl.runs.files import replacing, write_json
from pepo_rl.runs.folder import FORMAT, MACHINE_NOTE, RunFolder
from pepo_rl.runs.lock import locked
from pepo_rl.runs.resume import steps_done
from pepo_rl.runs.software import revision, versions
from pepo_rl.settings.diff import decisive, flatten
from pepo_rl.settings.secrets import stored
from pepo_rl.system.redaction import redacted, without_credentials

log = logging.getLogger(__name__)

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT)]


@contextmanager
def claimed(folder: RunFolder) -> Iterator[None]:
    """Keeps other runs out. Whichever write finds the disk full, it ends with the same message."""
    with ExitStack() as stack:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            visible = any(entry.name[0] != "." and entry != folder.inputs for entry in folder.path.iterdir())
            if visible and not folder.run_file.exists():
                raise UserError(f"run.dir: {folder.path} holds other files; name a new or empty folder")
            stack.enter_context(locked(folder.path))
        except OSError as error:
            raise UserError(f"run.dir: cannot write in {folder.path}: {error.strerror}") from error
        try:
            yield
        except Exception as error:
            if message := _full_disk(folder, error):
                raise RunError(message) from error
            raise


@contextmanager
def running(
    folder: RunFolder, config: Config, facts: Mapping[str, Any], asked: Config | None = None
) -> Iterator[None]:
    """Call it after `rewind`. `asked` is `config` before its `auto` values were decided."""
    before = folder.facts() if folder.run_file.exists() else {}
    now, done = datetime.now(UTC).isoformat(timespec="seconds"), steps_done(folder)
    software = {"versions": versions(), "revision": revision(), "image": os.environ.get("PEPO_IMAGE") or None}
    start = {"time": now, "after_step": done, "host": platform.node(), "cwd": os.getcwd(), **software}
    record = {
        "format": FORMAT,
        "status": "running",
        "started": before.get("started", now),
        **software,
        **facts,
        "changes": _history(folder, config, fingerprints_in(facts), done),
        "starts": [*before.get("starts", []), start],
        "last_checkpoint": done or None,
    }
    write_json(folder.run_file, without_credentials(record))
    with replacing(folder.config_file) as draft:
        settings = yaml.safe_dump(stored(config), sort_keys=False, allow_unicode=True)
        draft.write_text(_machine_note(asked or config, config) + settings, encoding="utf-8")
    try:
        yield
    except BaseException as error:
        ending = {"status": "unfinished"}
        if isinstance(error, Exception):
            ending = {"status": "failed", "error": redacted(_full_disk(folder, error) or str(error))}
        # A full disk or a lost lease must not hide the error that it caused.
        with suppress(OSError, RunError, UserError):
            write_json(folder.run_file, folder.facts() | ending)
        raise
    write_json(folder.run_file, folder.facts() | {"status": "finished"})


def _machine_note(asked: Config, settled: Config) -> str:
    """Lists the keys that were chosen for this machine, so that another machine chooses them again."""
    before, after = flatten(asdict(asked)), flatten(asdict(settled))
    keys = [key for key in after.keys() - decisive(after).keys() if before.get(key) != after[key]]
    return f"{MACHINE_NOTE}{' '.join(sorted(keys))}\n" if keys else ""


def _history(folder: RunFolder, config: Config, fingerprints: Mapping[str, str], done: int) -> list[Any]:
    """Every change that the steps so far, and the next, were made under."""
    if not done:
        return []
    # Steps that were taken back are made again under the later settings.
    history = [
        old | {"after_step": min(old["after_step"], done)} for old in folder.facts().get("changes", [])
    ]
    for change in find_changes(folder, config, fingerprints):
        log.warning("%s; that holds from step %d on (run.allow_changes)", change, done + 1)
        if change.name == "data.eval" and config.data.eval == "auto":
            log.warning("some problems of the new holdout may have been trained on")
        entry = change.entry(done)
        history += [entry] if entry not in history else []
    return history


def _full_disk(folder: RunFolder, error: BaseException | None) -> str | None:
    """Judged by the message, as safetensors, Arrow and Ray each raise their own exception type."""
    while error and not any(words in str(error) for words in _NO_ROOM):
        error = error.__cause__
    if error is None:
        return None
    saved = saved_checkpoints(folder)
    return (
        f"a disk or a quota is full ({str(error).strip().splitlines()[-1]}). Make room for {folder.path}, "
        f"and the same command {f'resumes after step {saved[-1].step}' if saved else 'starts again'}"
    )
