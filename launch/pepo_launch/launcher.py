"""Where a sweep's cells run, from its `hydra/launcher` and `hydra.launcher.*` words."""

from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from pepo_launch.compose import composed, hydras_errors
from pepo_launch.words import given, parses, quoted
from pepo_rl.errors import UserError


def launcher_settings(words: Sequence[str], folder: Path) -> DictConfig | None:
    """Hydra's own settings for a sweep on Slurm, or None for one that runs here."""
    typed = given(words)
    launcher = typed.pop("hydra/launcher", "basic")
    if launcher not in ("basic", "submitit_slurm"):
        raise UserError(
            f"hydra/launcher={launcher} is not supported; choose submitit_slurm, or leave it out to run here"
        )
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
    if launcher == "basic":
        return None
    with hydras_errors():
        settings = composed(overrides, return_hydra_config=True)
        OmegaConf.resolve(settings.hydra.launcher)
    return settings
