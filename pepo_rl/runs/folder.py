"""The run folder's layout, and reading it."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import yaml

from pepo_rl.config import Config
from pepo_rl.errors import UserError
from pepo_rl.runs.migrations import lift_facts, lift_settings
from pepo_rl.settings.diff import chosen, digest
from pepo_rl.settings.secrets import from_stored
from pepo_rl.system.redaction import masked, remember_secrets

log = logging.getLogger(__name__)

FORMAT = 1
MACHINE_NOTE = "# Chosen for the machine: "  # in config.yaml, before those keys
SECTIONS = "model data reward advantage credit loss rollout learner eval run checkpoint cluster log"


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def machine_keys(config_text: str) -> list[str]:
    """Those that a config.yaml lists as chosen for its machine."""
    return " ".join(re.findall(rf"(?m)^{MACHINE_NOTE}(.*)", config_text)).split()


def samples_file(folder: Path, name: str) -> Path:
    """The graded samples of the evaluation set of that name."""
    return folder / f"{quote(name, safe='')}.jsonl"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, config: Config) -> Self:
        """With no run.dir it is named after the settings, so that the same command finds it again."""
        name = f"{config.recipe}-{config.method}-{digest(chosen(asdict(config)))}"
        return cls(Path(config.run.dir or f"runs/{name}").expanduser())

    @property
    def run_file(self) -> Path:
        return self.path / "run.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def scores_file(self) -> Path:
        return self.path / "eval" / "scores.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def first_pass_file(self) -> Path:
        """How far this run has taken the tracker's first pass, whose results are cached elsewhere."""
        return self.logs / "first-pass.txt"

    @property
    def rewound(self) -> Path:
        """The records of steps that were made again, in a folder for each time that happened."""
        return self.path / "rewound"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def inputs(self) -> Path:
        """Functions and rows that were given as values."""
        return self.path / "pepo_inputs"

    @property
    def best_checkpoint(self) -> Path:
        return self.checkpoints / "best"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    def rollouts_file(self, step: int) -> Path:
        return self.path / "rollouts" / f"{step_name(step)}.parquet"

    def saved_steps(self) -> list[int]:
        """Those that have a rollouts file, in order."""
        names = (re.fullmatch(r"step-(\d+)\.parquet", path.name) for path in self.path.glob("rollouts/*"))
        return sorted({int(name[1]) for name in names if name})

    def samples(self, step: int) -> Path:
        return self.path / "eval" / step_name(step)

    def facts(self) -> dict[str, Any]:
        """run.json. Its `status` is running, unfinished, failed or finished."""
        try:
            facts = _mapping(self.run_file, json.loads)
        except _DamagedError as damage:
            if not (manifests := sorted(self.checkpoints.glob("step-*/checkpoint.json"))):
                raise
            facts = {"format": FORMAT}
            for manifest in manifests:
                with suppress(UserError):
                    facts = _mapping(manifest, json.loads).get("run") or facts
            limit = "" if "fingerprints" in facts else ", but changed inputs cannot be noticed without it"
            _warn_once(f"{damage}. The checkpoints are used{limit}")
            return facts | {"status": "unfinished"}
        if facts.get("format") != FORMAT:
            raise UserError(
                f"{self.run_file} has format {facts.get('format')!r}; this version reads {FORMAT}"
            )
        if "error" in facts:  # which may quote one of its secrets
            with suppress(UserError):
                self.settings()
        return lift_facts(facts)

    def settings(self, *, secrets: bool = False) -> dict[str, Any]:
        """config.yaml. With `secrets`, any that an earlier release stored are left in."""
        saved = _mapping(self.config_file, yaml.safe_load)
        if lost := [name for name in SECTIONS.split() if name not in saved]:  # defaults would stand in
            raise UserError(f"{self.config_file} is damaged: it has no {lost[0]}")
        settings = from_stored(lift_settings(saved))
        remember_secrets(settings)
        return settings if secrets else masked(settings) | {"references": settings["references"]}

    def metrics(self) -> list[dict[str, Any]]:
        return _lines(self.metrics_file)

    def scores(self) -> list[dict[str, Any]]:
        """One line per evaluation and set: `step`, and the fields of `evaluation.scores.Score`."""
        return _lines(self.scores_file)

    def warn_of_gaps(self) -> None:
        """Names the steps that the run has made, but that its records no longer hold."""
        facts = self.facts()
        finished = facts.get("status") == "finished"
        recorded, scored = (_steps(lines) for lines in (self.metrics(), self.scores()))
        trained = finished and "evaluation_of" not in facts
        last = self.settings()["run"]["steps"] if trained else max(recorded, default=0)
        sampled = sorted(int(path.name[5:]) for path in self.path.glob("eval/step-" + "[0-9]" * 6))
        evaluated = sampled if finished else sampled[:-1]  # samples are written before their scores
        for path, steps, kept in (
            (self.metrics_file, range(1, last + 1), recorded),
            (self.scores_file, evaluated, scored),
        ):
            if lost := next((str(step) for step in steps if step not in kept), None):
                _warn_once(f"{path} has lost lines, the first of them for step {lost}")


class _DamagedError(UserError):
    pass


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _steps(lines: list[Any]) -> set[int]:
    return {line["step"] for line in lines if isinstance(line, dict) and isinstance(line.get("step"), int)}


def _mapping(path: Path, parse: Any) -> dict[str, Any]:
    try:
        value = parse(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path.parent} is not a run folder: it has no {path.name}") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    except (ValueError, yaml.YAMLError) as error:
        raise _DamagedError(f"{path} cannot be read: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} is damaged: it does not hold keys and values")
    return value


def _lines(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError:
            if line.endswith((b"\n", b"\r")):  # or it is half written, by a run that is live or was killed
                raise UserError(f"{path}, line {number}, is not JSON") from None
    return records
