"""How a job starts: `train`, the `pepo` command, Hydra composition and sweeps. Only `train` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pepo_launch.api import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    if name == "train":  # it loads Hydra, which `pepo --help` should not wait for
        from pepo_launch.api import train

        return train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
