"""`pepo replay`: another credit rule on a step's saved rollouts, with no model and no Ray."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pepo_launch.columns import aligned
from pepo_launch.compose import given, overridden, saved_config
from pepo_rl.config import Config
from pepo_rl.errors import UserError
from pepo_rl.records import Floats
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import SavedRollout, read_rollouts
from pepo_rl.terminal import printable

_ROUNDING = 1e-6  # relative: Â is kept in fp32
_MOST_CHANGED = 5


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pepo replay",
        description="Applies a credit rule to a step's saved rollouts and advantages, and shows how its "
        "token advantages differ from those that were trained on. Nothing is written.",
    )
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", default=[], help="method, credit or credit.*"
    )
    parser.add_argument("--step", type=int, metavar="N", help="the step to replay (default: the last saved)")
    arguments = parser.parse_intermixed_args(argv)
    folder = RunFolder(Path(arguments.run).expanduser())
    folder.facts()  # refuses what is not a run, or is of another format
    ran = saved_config(folder.settings())
    config = _changed(ran, arguments.settings)
    step = _saved_step(folder, arguments.step)
    saved = read_rollouts(folder.rollouts_file(step))

    from pepo_rl.algorithm.rules import CreditRule  # loads torch, which a mistake should not wait for

    credit = CreditRule(config.credit)([row.rollout for row in saved], [row.advantage for row in saved])
    names = [settings.credit.function or settings.credit.name for settings in (ran, config)]
    print(printable(f"Step {step}, {len(saved):,} rollouts. Ran: {names[0]}. Replayed: {names[1]}."))
    print(_comparison(saved, credit))
    return 0


def _changed(ran: Config, words: Sequence[str]) -> Config:
    config = overridden(ran, [word for word in words if "recipe" not in given([word])])
    for key in given(words):
        if key.partition(".")[0] not in ("method", "credit"):
            raise UserError(f"{key} would change nothing: replay takes only method, credit and credit.*")
    if (config.advantage.name == "tracker") != (ran.advantage.name == "tracker"):
        raise UserError(
            f"method={config.method} has another advantage than the run's ({ran.advantage.name}), and replay "
            f"keeps the saved advantages; for its rule alone, write credit={config.credit.name}"
        )
    return config


def _saved_step(folder: RunFolder, step: int | None) -> int:
    steps = [m["step"] for m in folder.metrics() if folder.rollouts_file(m["step"]).is_file()]
    if not steps:
        raise UserError(
            f"{folder.path} has no saved rollouts; run.save_rollouts_every sets which steps save them"
        )
    if step is not None and step not in steps:
        listed = steps if len(steps) < 7 else [*steps[:3], "…", steps[-1]]
        raise UserError(f"{folder.path} has no rollouts of step {step}; it has {', '.join(map(str, listed))}")
    return steps[-1] if step is None else step


def _comparison(saved: Sequence[SavedRollout], credit: Sequence[Floats]) -> str:
    old, new = (np.concatenate(c, dtype=float) for c in ([row.token_advantages for row in saved], credit))
    entropies = np.concatenate([row.rollout.entropies for row in saved])
    uncertain = entropies >= np.quantile(entropies, 0.8)
    profiles = [_profile(values, uncertain) for values in (old, new)]
    table = aligned([["", "ran", "replayed"], *([key, *(p[key] for p in profiles)] for key in profiles[0])])

    changed = ~np.isclose(new, old, rtol=_ROUNDING, atol=0)
    if not changed.any():
        reason = "" if old.any() else " Every one is 0 in this step, so try another --step."
        return f"\n{table}\n\nThe token advantages are the same.{reason}"
    norms = np.linalg.norm(old) * np.linalg.norm(new)
    summary = [
        ["tokens changed", f"{changed.sum():,} of {len(old):,}"],
        ["signs reversed", f"{np.count_nonzero(old * new < 0):,}"],
        ["mean |difference|", f"{np.abs(new - old).mean():.4g}"],
        ["largest |difference|", f"{np.abs(new - old).max():.4g}"],
        ["cosine similarity", f"{old @ new / norms:.4f}" if norms else "undefined"],
    ]
    return "\n\n".join([f"\n{table}", aligned(summary), _most_changed(saved, credit)])


def _profile(credit: Floats, uncertain: np.ndarray) -> dict[str, str]:
    sizes = np.abs(credit)
    return {
        "tokens with Â ≠ 0": f"{np.count_nonzero(credit) / len(credit):.1%}",
        "mean Â": f"{credit.mean():.4g}",
        "mean |Â|": f"{sizes.mean():.4g}",
        "largest |Â|": f"{sizes.max():.4g}",
        "share of |Â| on the top 20% by entropy": f"{sizes[uncertain].sum() / (sizes.sum() or 1):.1%}",
    }


def _most_changed(saved: Sequence[SavedRollout], credit: Sequence[Floats]) -> str:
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
    return aligned(rows)
