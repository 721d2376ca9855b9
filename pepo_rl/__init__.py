"""PEPO and its baselines. The names in `__all__` are the public Python interface; all others are private."""

from typing import TYPE_CHECKING, Any

from pepo_rl.records import Problem, Rollout

if TYPE_CHECKING:
    from pepo_rl.algorithm.proximal import proximal_entropy, proximal_weights

__all__ = ["Problem", "Rollout", "proximal_entropy", "proximal_weights"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # these load torch, so they wait until they are asked for
        from pepo_rl.algorithm import proximal

        return getattr(proximal, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
