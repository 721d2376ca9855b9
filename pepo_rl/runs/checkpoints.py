"""Checkpoints that are complete or absent, checksummed, and free of pickles and of any worker layout."""

import hashlib
import json
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import save_file

from pepo_rl.config import Config
from pepo_rl.errors import UserError
from pepo_rl.protocols import Pools
from pepo_rl.runs.files import discard, replacing, write_json
from pepo_rl.runs.folder import FORMAT, RunFolder, step_name
from pepo_rl.runs.writer import Writer
from pepo_rl.step.single_stream import SingleStream

log = logging.getLogger(__name__)

TRACKER_FILE = "tracker.safetensors"
_MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest whole one. Damaged ones are named, and set aside where they cannot displace good ones."""
    paths = sorted(folder.checkpoints.glob("step-*"), reverse=True)
    for place, path in enumerate(paths):
        if (damage := _damage(path)) is None:
            for damaged in paths[:place]:
                damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{time.time_ns()}"))
            return Checkpoint(int(path.name.removeprefix("step-")), path)
        log.warning("checkpoint %s is damaged: %s", path, damage)
    if paths:
        raise UserError(
            f"every checkpoint in {folder.checkpoints} is damaged; remove them to start from step 1"
        )
    return None


class Checkpointer:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        pools: Pools,
        single_stream: SingleStream | None,
        writer: Writer,
    ) -> None:
        self._config, self._folder, self._pools = config, folder, pools
        self._single_stream, self._writer = single_stream, writer
        self._saved_at = time.monotonic()

    def if_due(self, step: int) -> None:
        settings = self._config.checkpoint
        by_steps = settings.every and step % settings.every == 0
        by_time = settings.minutes and time.monotonic() - self._saved_at >= 60 * settings.minutes
        if by_steps or by_time or (settings.final and step == self._config.run.steps):
            self.save(step)

    def save(self, step: int) -> None:
        """Unless that step is saved already, or is step 0."""
        self._writer.flush()
        if not step or (self._folder.checkpoints / step_name(step)).exists():
            return
        with ExitStack() as stack:
            draft = stack.enter_context(replacing(self._folder.checkpoints / step_name(step)))
            draft.mkdir()
            self._pools.learners_turn()
            self._pools.learners.save(draft)
            self._pools.engines_turn()
            if self._single_stream:
                save_file(self._single_stream.state(), draft / TRACKER_FILE)
            # The writer seals it after the step's metrics, so no checkpoint is ever ahead of them.
            self._writer.submit(self._seal, step, draft, stack.pop_all())
        self._saved_at = time.monotonic()

    def _seal(self, step: int, draft: Path, commit: ExitStack) -> None:
        with commit:
            checksums = {path.name: _checksum(path) for path in sorted(draft.iterdir())}
            write_json(draft / _MANIFEST, {"format": FORMAT, "step": step, "sha256": checksums})
        for old in sorted(self._folder.checkpoints.glob("step-*"))[: -self._config.checkpoint.keep]:
            discard(old)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _damage(path: Path) -> str | None:
    try:
        manifest = json.loads((path / _MANIFEST).read_text())
        version, checksums = manifest["format"], manifest["sha256"]
        if version == FORMAT:
            wrong = [name for name, checksum in checksums.items() if _checksum(path / name) != checksum]
            return f"{wrong[0]} does not match its checksum" if wrong else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    raise UserError(f"{path} has format {version!r}; this version reads {FORMAT}")
