"""Where a sweep's cells run, from its `hydra/launcher` and `hydra.launcher.*` words."""

import os
from collections.abc import Sequence
from pathlib import Path

from hydra import initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf

from pepo_launch.jobs.process import pass_on, training
from pepo_launch.settings.compose import composed, hydras_errors
from pepo_launch.settings.config_files import CONFIGS
from pepo_launch.settings.overrides import given, parses, quoted, without_secrets
from pepo_launch.sweeps.cells import Cell
from pepo_rl.errors import UserError
from pepo_rl.system.signals import stop_requests


def launcher_settings(words: Sequence[str], folder: Path) -> DictConfig | None:
    """Hydra's own settings, or None for a sweep whose cells run here and in turn."""
    if not (overrides := _overrides(words, folder)):
        return None
    with hydras_errors():
        try:
            settings = composed(overrides, return_hydra_config=True)
        except MissingConfigException as error:
            known = ", ".join(error.options or ())
            raise UserError(
                f"{overrides[0]} is not installed; install its plugin, or choose from {known}"
            ) from None
        OmegaConf.resolve(settings.hydra.launcher)
    return settings


def export_secrets(cells: Sequence[Cell]) -> dict[str, str]:
    """A launcher writes its jobs to files, so words with secrets go in the variables that this returns."""
    words = dict.fromkeys(word for cell in cells for word in cell.words)
    secret = [word for word in words if without_secrets(*word.split("=", 1)) != word.partition("=")[2]]
    names = {word: f"PEPO_SECRET_{number}" for number, word in enumerate(secret)}
    os.environ.update({name: word for word, name in names.items()})
    return names


def run_launcher(cells: Sequence[Cell], words: Sequence[str], folder: Path) -> None:
    """Through any launcher of Hydra's. Each of its jobs runs `pepo train` for one cell."""
    names = export_secrets(cells)
    jobs = [[names.get(word, word) for word in cell.words] for cell in cells]

    def train(job: DictConfig) -> int:
        own = [word if "=" in word else os.environ[word] for word in jobs[job.cell]]
        with stop_requests() as requests, training(own) as process:
            pass_on(requests, process)
            return process.wait()

    ConfigStore.instance().store("cell", {"cell": 0})
    overrides = [*_overrides(words, folder / ".hydra"), f"cell=range({len(cells)})"]
    with hydras_errors(), initialize_config_module(CONFIGS, version_base=None):
        hydra = GlobalHydra.instance().hydra
        assert hydra
        hydra.multirun("cell", train, overrides, with_log_configuration=False)


def _overrides(words: Sequence[str], folder: Path) -> list[str]:
    typed = given(words)
    launcher = typed.pop("hydra/launcher", "basic")
    overrides = [f"hydra/launcher={launcher}", "hydra.job.name=pepo"]
    overrides.append(f"hydra.sweep.dir={quoted(str(folder.expanduser().absolute()))}")
    for key, value in typed.items():
        if not key.startswith("hydra.launcher."):
            raise UserError(
                f"{key} is not used; of Hydra's keys only hydra.launcher.* are, and run.dir is the folder"
            )
        if launcher == "basic":
            raise UserError(f"{key} needs hydra/launcher=submitit_slurm")
        key = f"++{key}" if key.startswith("hydra.launcher.additional_parameters") else key  # any of sbatch's
        overrides.append(f"{key}={value if parses(key, value, sweep=False) else quoted(value)}")
    if launcher == "submitit_local" and "hydra.launcher.timeout_min" not in typed:
        overrides.append("hydra.launcher.timeout_min=525600")  # or it would end each cell after an hour
    return [] if launcher == "basic" else overrides
