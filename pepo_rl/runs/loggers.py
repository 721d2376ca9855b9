"""TensorBoard and Weights & Biases. They mirror the run folder, and no failure of theirs stops a run."""

import importlib.util
import json
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from pepo_rl.config.schema import Config
from pepo_rl.config.secrets import stored
from pepo_rl.errors import UserError
from pepo_rl.runs.files import write_json
from pepo_rl.runs.folder import RunFolder
from pepo_rl.system.redaction import redacted

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 120  # at the end, while the job still holds its GPUs


def check_loggers(config: Config) -> None:
    """Raises UserError for a logger that is asked for but not installed."""
    for name in _chosen(config):
        if importlib.util.find_spec(name) is None:
            raise UserError(f"log.{name} is set, but {name} is not installed; pip install 'pepo-rl[{name}]'")


class Loggers:
    def __init__(self, config: Config, folder: RunFolder, done: int) -> None:
        """`done` steps are in the folder already. A logger that lacks them is given them first."""
        self._open: dict[str, _TensorBoard | _WandB] = {}
        for name in _chosen(config):
            with self._guarded(name):
                self._open[name] = _WandB(config, folder, done) if name == "wandb" else _TensorBoard(folder)
        if self._open:
            history = [(metrics["step"], metrics) for metrics in folder.metrics()]
            history += [(s.step, {f"eval/{s.name}": s.accuracy}) for s in folder.scores()]
            history += [(own.step, {f"eval_loss/{own.name}": own.loss}) for own in folder.losses()]
            for step, values in sorted(history, key=lambda entry: entry[0]):
                self.log(step, values)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {key: v for key, v in values.items() if key != "step" and isinstance(v, int | float)}
        for name, logger in list(self._open.items()):
            with self._guarded(name):
                logger.log(step, numbers)

    def close(self, *, failed: bool = False) -> None:
        for name in list(self._open):
            with self._guarded(name):
                self._open.pop(name).close(failed)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = redacted(repr(error))
            log.warning("log.%s failed, and is now off; the run folder has every number (%s)", name, cause)
            if broken := self._open.pop(name, None):
                with suppress(Exception):
                    broken.close(failed=True)


def _chosen(config: Config) -> list[str]:
    return [name for name in ("tensorboard", "wandb") if getattr(config.log, name)]


class _TensorBoard:
    """Starts afresh each time, so that steps which a resume takes back leave no trace."""

    def __init__(self, folder: RunFolder) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = folder.path / "tensorboard"
        if events.exists():
            shutil.rmtree(events)
        events.mkdir()
        # TensorBoard's own writers have a thread, and can wait for it for ever once it has failed.
        self._records = RecordWriter((events / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._write(file_version="brain.Event:2")

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": k, "simple_value": v} for k, v in numbers.items()]})

    def close(self, failed: bool) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


class _WandB:
    """One W&B run across resumes. It cannot take a step back, so one that is run again is not resent."""

    def __init__(self, config: Config, folder: RunFolder, done: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._file = folder.path / "wandb" / "sent.json"
        self._sent: dict[str, Any] = {"id": uuid.uuid4().hex, "steps": {}}  # the last step sent of each key
        if done and self._file.exists():
            self._sent = json.loads(self._file.read_text())
        write_json(self._file, self._sent)
        self._run = wandb.init(
            project=config.log.wandb,
            id=self._sent["id"],
            name=config.run.name or folder.path.resolve().name,
            dir=folder.path,
            config=stored(config),
            resume="allow",
            reinit="create_new",
            # Its monitor of the machine can ask a cloud's metadata address.
            settings=wandb.Settings(
                console="off",
                silent=True,
                finish_timeout=_UPLOAD_SECONDS,
                x_disable_stats=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
            ),
        )
        if not self._run.offline:  # a kill loses what was not yet uploaded
            arrived = self._run.summary.get("step", -1)
            self._sent["steps"] = {key: min(step, arrived) for key, step in self._sent["steps"].items()}
        self._run.define_metric("*", step_metric="step")
        log.info(
            "Weights & Biases: %s", f"offline, in {self._file.parent}" if self._run.offline else self._run.url
        )

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        last = self._sent["steps"]
        if new := {key: value for key, value in numbers.items() if step > last.get(key, -1)}:
            self._run.log({"step": step} | new)
            last |= dict.fromkeys(new, step)
            write_json(self._file, self._sent)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
