"""Saves a checkpoint when one is due, and keeps only the newest, and the best."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from numpy.typing import NDArray
from safetensors.numpy import save_file

from pepo_rl.config.schema import Config
from pepo_rl.protocols import Pools
from pepo_rl.runs.checkpoints import TRACKER_FILE, saved_checkpoints, seal
from pepo_rl.runs.files import discard, replacing
from pepo_rl.runs.folder import RunFolder, step_name
from pepo_rl.runs.writer import Writer

log = logging.getLogger(__name__)


class _IncompleteError(Exception):
    pass


class Checkpointer:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        pools: Pools,
        counts: Callable[[], dict[str, NDArray[Any]]],
        writer: Writer,
    ) -> None:
        self._config, self._folder, self._pools = config, folder, pools
        self._counts, self._writer = counts, writer
        self._saved_at = time.monotonic()
        self._prune()  # a kill can fall between a save and its pruning

    def if_due(self, step: int) -> None:
        settings = self._config.checkpoint
        by_steps = settings.every and step % settings.every == 0
        by_time = settings.minutes and time.monotonic() - self._saved_at >= 60 * settings.minutes
        if by_steps or by_time or (settings.final and step == self._config.run.steps):
            self.save(step)

    def if_best(self, step: int) -> None:
        """Call it after that step's evaluation."""
        if self._config.checkpoint.best:
            self._writer.flush()
            if self._best([step]) == step:
                self.save(step)
                self._writer.submit(self._prune)

    def save(self, step: int) -> None:
        """Saves a checkpoint, unless that step is saved already or is step 0."""
        self._writer.flush()
        if not step or (self._folder.checkpoints / step_name(step)).exists():
            return
        with ExitStack() as stack:
            draft = stack.enter_context(replacing(self._folder.checkpoints / step_name(step)))
            draft.mkdir()
            self._pools.learners_turn()
            self._pools.learners.save(draft)
            self._pools.engines_turn()
            if counts := self._counts():
                save_file(counts, draft / TRACKER_FILE)
            # The writer seals it after the step's metrics, so no checkpoint is ever ahead of them.
            self._writer.submit(self._seal, step, draft, stack.pop_all())
        self._saved_at = time.monotonic()

    def rescue(self, step: int, failure: Exception) -> None:
        """After a failure, saves that step if the learners and the disk still work."""
        saved = not step or (self._folder.checkpoints / step_name(step)).exists()
        if saved or self._writer.failed:
            return
        try:
            if self._pools.retire_engines(failure):
                log.info("Saving step %d before stopping", step)
                self.save(step)
                self._writer.flush()
        except Exception as error:  # the first failure is the one to end with
            log.warning("step %d could not be saved: %s", step, error)

    def _seal(self, step: int, draft: Path, commit: ExitStack) -> None:
        info = replace(self._folder.info(), last_checkpoint=step)
        with suppress(_IncompleteError):
            with commit:
                if (checksums := self._pools.learners.saved()) is None:
                    log.warning(
                        "step %d is not saved, as a learner was lost before it had been written", step
                    )
                    raise _IncompleteError
                seal(draft, step, checksums, info)
            self._folder.write_info(info)
        self._prune()

    def _best(self, unsaved: Sequence[int] = ()) -> int | None:
        """The saved step with the best mean score over the sets, or else loss. The earliest wins a tie."""
        steps = {*unsaved, *(checkpoint.step for checkpoint in saved_checkpoints(self._folder))}
        scores = defaultdict(list)
        lines = self._folder.scores()
        graded = {line.name for line in lines if not line.binary}  # at any step
        for line in lines:
            if line.step in steps:
                scores[line.step].append(line.measure(binary=line.name not in graded)[0])
        for own in () if lines else self._folder.losses():
            if own.step in steps:
                scores[own.step].append(-own.loss)
        return max(scores, key=lambda step: (len(scores[step]), fmean(scores[step]), -step), default=None)

    def _prune(self) -> None:
        best, link = self._best() if self._config.checkpoint.best else None, self._folder.best_checkpoint
        with suppress(OSError):  # some file systems have no links, and a folder of that name is the user's
            if link.is_symlink() and (best or not link.exists()):
                link.unlink()
            if best:
                link.symlink_to(step_name(best))
        for old in saved_checkpoints(self._folder)[: -self._config.checkpoint.keep]:
            if old.step != best:
                discard(old.path)
