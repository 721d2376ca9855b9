"""How another rule's token advantages differ from those that a step was trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pepo_rl.errors import UserError
from pepo_rl.records import Floats
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import SavedRollout

Table = list[list[str]]

_ROUNDING = 1e-6  # relative: Â is kept in fp32
_MOST_CHANGED = 5


def step_to_replay(folder: RunFolder, step: int | None) -> int:
    if folder.info().evaluation_of:
        raise UserError(f"{folder.path} holds an evaluation, which has no advantages")
    if not (steps := folder.saved_steps()):
        raise UserError(
            f"{folder.path} has no saved rollouts; run.save_rollouts_every sets which steps save them"
        )
    if step is not None and step not in steps:
        listed = steps if len(steps) < 7 else [*steps[:3], "…", steps[-1]]
        raise UserError(f"{folder.path} has no rollouts of step {step}; it has {', '.join(map(str, listed))}")
    return steps[-1] if step is None else step


def changed_since(folder: RunFolder, step: int) -> dict[str, Any]:
    """The credit settings that `step` had and that the run's config.yaml no longer has, by dotted key."""
    later = [change for change in folder.info().changes if change.after_step >= step]
    return {
        change.name: change.was
        for change in later[::-1]
        if change.name.startswith(("credit.", "teacher.weight"))
    }


def compare(saved: Sequence[SavedRollout], credit: Sequence[Floats]) -> list[Table]:
    """Each rule in summary; then how many tokens changed, and the rollouts that changed most."""
    old, new = (np.concatenate(c, dtype=float) for c in ([row.token_advantages for row in saved], credit))
    entropies = np.concatenate([row.rollout.entropies for row in saved])
    uncertain = entropies >= np.quantile(entropies, 0.8)
    profiles = [_profile(values, uncertain) for values in (old, new)]
    rules = [["", "ran", "replayed"], *([key, *(p[key] for p in profiles)] for key in profiles[0])]

    changed = ~np.isclose(new, old, rtol=_ROUNDING, atol=0)
    if not changed.any():
        reason = "" if old.any() else " Every one is 0 in this step, so try another --step."
        return [rules, [[f"The token advantages are the same.{reason}"]]]
    norms = np.linalg.norm(old) * np.linalg.norm(new)
    summary = [
        ["tokens changed", f"{changed.sum():,} of {len(old):,}"],
        ["signs reversed", f"{np.count_nonzero(old * new < 0):,}"],
        ["mean |difference|", f"{np.abs(new - old).mean():.4g}"],
        ["largest |difference|", f"{np.abs(new - old).max():.4g}"],
        ["cosine similarity", f"{old @ new / norms:.4f}" if norms else "undefined"],
    ]
    return [rules, summary, _most_changed(saved, credit)]


def _profile(credit: Floats, uncertain: np.ndarray) -> dict[str, str]:
    sizes = np.abs(credit)
    return {
        "tokens with Â ≠ 0": f"{np.count_nonzero(credit) / len(credit):.1%}",
        "mean Â": f"{credit.mean():.4g}",
        "mean |Â|": f"{sizes.mean():.4g}",
        "largest |Â|": f"{sizes.max():.4g}",
        "share of |Â| on the top 20% by entropy": f"{sizes[uncertain].sum() / (sizes.sum() or 1):.1%}",
    }


def _most_changed(saved: Sequence[SavedRollout], credit: Sequence[Floats]) -> Table:
    gaps = [np.abs(new - row.token_advantages) for row, new in zip(saved, credit, strict=True)]
    rows = [["most changed problem", "sample", "score", "A", "at token", "ran", "replayed"]]
    for place in sorted(range(len(saved)), key=lambda place: -gaps[place].max())[:_MOST_CHANGED]:
        row, token = saved[place], int(gaps[place].argmax())
        if gaps[place][token]:
            before, after = row.token_advantages[token], credit[place][token]
            figures = (row.rollout.sample, row.rollout.score, row.advantage, token, before, after)
            rows.append(
                [row.rollout.problem_id, *(f"{x}" if isinstance(x, int) else f"{x:.4g}" for x in figures)]
            )
    return rows
