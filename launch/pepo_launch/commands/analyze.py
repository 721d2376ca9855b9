"""pepo analyze ANALYSIS ...

  position    RUN | key=value ...       entropy H and proximal entropy e along a response
  difficulty  RUN | key=value ...       H and e by the prompt's difficulty, and where a top-20% rule lands
  heatmap     RUN | key=value ...       one response, coloured by H and by e
  intervention CHECKPOINT key=value ... a base model writes, and CHECKPOINT samples the top positions
  curves      PATH ...                  validation accuracy over steps, with its spread over seeds

Each writes ANALYSIS.csv, .png and .pdf. RUN is a folder with saved rollouts. With no RUN, the keys are those
of `pepo eval`, and 8 responses per problem are sampled, saved in run.dir, and used again by the same keys.
credit.window, credit.tau and credit.success_threshold apply to both. For example:

  pepo analyze position runs/mine --steps 1:20
  pepo analyze difficulty recipe=qwen3_4b data.eval=mine.jsonl
  pepo analyze intervention runs/mine data.eval=aime24
"""

import argparse
import logging
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pepo_launch.commands import eval as evaluation
from pepo_launch.compose import given, load_config, saved_config, set_by
from pepo_launch.console import show_messages
from pepo_rl.config import Config, CreditConfig
from pepo_rl.errors import UserError
from pepo_rl.runs.folder import RunFolder
from pepo_rl.settings_diff import decisive, digest
from pepo_rl.terminal import printable

log = logging.getLogger(__name__)

# The analyses import torch and matplotlib, which help and mistakes should not wait for; so they load late.
_ANALYSES = ("position", "difficulty", "heatmap", "intervention", "curves")
_FLAGS = {"steps": _ANALYSES[:3], "problem": ("heatmap",), "sample": ("heatmap",)}
_MEASURE_KEYS = ("credit.window", "credit.tau", "credit.success_threshold")
_SAMPLES = 8


@dataclass(frozen=True)
class _Asked:
    analysis: str
    paths: list[str]
    words: list[str]  # the settings, but for those of the measure
    measure: dict[str, Any]  # fields of CreditConfig
    out: str | None
    steps: range | None
    problem: str | None
    sample: int | None


def main(argv: list[str]) -> int:
    asked = _parse(argv)
    show_messages()
    {"intervention": _intervention, "curves": _curves}.get(asked.analysis, _of_rollouts)(asked)
    return 0


def _parse(argv: list[str]) -> _Asked:
    parser = argparse.ArgumentParser(prog="pepo analyze", usage=(__doc__ or "").replace("%", "%%").rstrip())
    parser.add_argument("analysis", choices=_ANALYSES, help=argparse.SUPPRESS)
    parser.add_argument("inputs", nargs="*", default=[], help=argparse.SUPPRESS)
    parser.add_argument("--out", metavar="DIR", help="where to write (default: analysis/ in the folder read)")
    parser.add_argument("--steps", metavar="N|FIRST:LAST", help="the saved steps to read (default: all)")
    parser.add_argument("--problem", metavar="ID", help="heatmap: the problem to show")
    parser.add_argument("--sample", metavar="N", type=int, help="heatmap: which of its responses, from 0")
    if not {"-h", "--help"} & set(argv):
        parser.usage = "pepo analyze ANALYSIS [PATH ...] [key=value ...]; see --help"
    flags = parser.parse_intermixed_args(argv)
    for flag, analyses in _FLAGS.items():
        if getattr(flags, flag) is not None and flags.analysis not in analyses:
            raise UserError(f"--{flag} does not apply to {flags.analysis}")
    words = [word for word in flags.inputs if re.match(r"\+*[\w.]+=", word) and not os.path.isdir(word)]
    measure = [word for word in words if given([word]).keys() <= set(_MEASURE_KEYS)]
    credit = asdict(load_config(measure).credit) if measure else {}
    return _Asked(
        analysis=flags.analysis,
        paths=[word for word in flags.inputs if word not in words],
        words=[word for word in words if word not in measure],
        measure={name: value for name, value in credit.items() if f"credit.{name}" in given(measure)},
        out=flags.out,
        steps=None if flags.steps is None else _span(flags.steps),
        problem=flags.problem,
        sample=flags.sample,
    )


def _span(text: str) -> range:
    if not (match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text)):
        raise UserError(f"--steps must be a step or FIRST:LAST, such as 10 or 1:20, not {text!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _of_rollouts(asked: _Asked) -> None:
    folder = _named_folder(asked) if asked.paths else _sampled_folder(asked)
    _out(asked, folder.path)  # refused now, and not after reading a long run
    credit = replace(saved_config(folder.settings()).credit, **asked.measure)

    from pepo_rl.analysis.saved import Census, read_steps, saved_steps

    steps = saved_steps(folder, asked.steps)
    if asked.analysis == "heatmap":
        return _heat_map(asked, folder, steps, credit)

    from pepo_rl.analysis import difficulty, position

    analysis: Any = position if asked.analysis == "position" else difficulty
    census = Census(credit.window)
    rows = analysis.measure(census.counting(read_steps(folder, steps)), credit)
    print(census.describe())
    if 2 * census.short > census.responses:
        log.warning(
            "most responses are shorter than the window, so their e is relative to the whole response "
            "and not to a token's neighbours; see rollout.max_new_tokens and credit.window"
        )
    _save(asked, folder.path, rows, lambda: [analysis.draw(rows)])


def _named_folder(asked: _Asked) -> RunFolder:
    if len(asked.paths) > 1:
        raise UserError(f"{asked.analysis} reads one run, but {len(asked.paths)} were named")
    if asked.words:
        raise UserError(
            f"{next(iter(given(asked.words)))} would change nothing: saved rollouts take only "
            f"{', '.join(_MEASURE_KEYS)}. To sample from the run's model, write model.path={asked.paths[0]}"
        )
    folder = RunFolder(Path(asked.paths[0]).expanduser())
    folder.facts()  # refuses what is not a run, or is of another format
    return folder


def _sampled_folder(asked: _Asked) -> RunFolder:
    if not asked.words:
        raise UserError(f"{asked.analysis} needs a run's folder, or model.path=... and data.eval=...")
    if asked.steps is not None:
        raise UserError("--steps chooses among a run's saved steps, and no run was named")
    # The training sampler, unless asked otherwise: a recipe's greedy evaluation would give 8 of a kind.
    sampler = [] if "eval.temperature" in given(asked.words) else ["eval.temperature=null"]
    config, trained = evaluation.settings([*sampler, *asked.words])
    if "eval.samples" not in given(asked.words) and config.eval.temperature != 0:
        config.eval.samples = _SAMPLES
    config.run.dir = config.run.dir or _default_folder("samples", config)

    from pepo_workers.analysis_job import sample_rollouts
    from pepo_workers.evaluation_job import Subject

    subject = Subject(trained.model.path, trained.run.steps) if trained else Subject(config.model.path)
    return sample_rollouts(config, subject)


def _heat_map(asked: _Asked, folder: RunFolder, steps: Sequence[int], credit: CreditConfig) -> None:
    from pepo_rl.analysis import heat_map
    from pepo_rl.analysis.saved import read_steps
    from pepo_rl.token_text import run_tokenizer, token_texts

    tokenizer, newest_first = run_tokenizer(folder), steps[::-1]
    for step, groups in zip(newest_first, read_steps(folder, newest_first), strict=True):
        if rollout := heat_map.choose(groups, asked.problem, asked.sample, credit):
            title = heat_map.title(rollout, step)
            break
    else:
        known = groups[-1][-1]
        raise UserError(
            "no saved response fits --problem and --sample; "
            f"one that would is --problem {shlex.quote(known.problem_id)} --sample {known.sample}"
        )
    tokens = heat_map.measure(rollout, token_texts(tokenizer, rollout.response_ids), credit)
    prompt = "".join(token_texts(tokenizer, rollout.prompt_ids))
    print(printable(title))
    _save(asked, folder.path, tokens, lambda: heat_map.draw(tokens, title, prompt, credit.window))


def _intervention(asked: _Asked) -> None:
    if len(asked.paths) != 1:
        raise UserError("intervention needs one CHECKPOINT: a run, a run's checkpoint, or a model")
    others = [word for word in asked.words if "model.path" not in given([word])]
    config, trained = evaluation.settings([*others, f"model.path={asked.paths[0]}"])
    checkpoint = config.model.path  # of a live run, the one that is newest now
    if trained and others == asked.words:
        config.model.path = trained.model.path
    elif given(asked.words).keys() & {"model.path", "recipe"}:
        config.model.path = load_config(asked.words).model.path
    else:
        raise UserError(
            f"{checkpoint} is not a run, so name its base model with model.path=... or recipe=..."
        )
    config.credit = replace(config.credit, **asked.measure)
    config.run.dir = config.run.dir or _default_folder("intervention", config, checkpoint)

    from pepo_rl.analysis import intervention
    from pepo_workers.analysis_job import run_intervention
    from pepo_workers.evaluation_job import Subject

    folder, points = run_intervention(config, Subject(config.model.path), checkpoint)
    _save(asked, folder.path, points, lambda: [intervention.draw(points)])


def _curves(asked: _Asked) -> None:
    if asked.words or asked.measure or not asked.paths:
        raise UserError("curves takes the folders of runs or sweeps, and no settings")

    from pepo_rl.analysis import curves
    from pepo_rl.evaluation.results import read_results

    results, left_out = read_results(asked.paths)
    methods = {result.settings["method"]: set_by(result.settings["method"]) for result in results}
    points, unused = curves.measure(results, methods)
    for run in [*left_out, *unused]:
        log.warning("%s is left out: %s", run.path, run.reason)
    if not points:
        raise UserError("no finished training run there has evaluations (data.eval, eval.every)")
    _save(asked, Path(asked.paths[0]), points, lambda: [curves.draw(points)])


def _default_folder(kind: str, config: Config, *more: str) -> str:
    return f"runs/{kind}-{digest([decisive(asdict(config)), asdict(config.eval), *more])}"


def _out(asked: _Asked, home: Path) -> Path:
    out = Path(asked.out or home / "analysis").expanduser()
    existing = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"cannot write in {out}; choose another --out")
    return out


def _save(asked: _Asked, home: Path, rows: Sequence[Any], draw: Callable[[], Iterable[Any]]) -> None:
    from pepo_rl.analysis import style

    stem = _out(asked, home) / asked.analysis
    with style.paper_look():
        style.save(stem, [asdict(row) for row in rows], draw())
    print(printable(f"Wrote {stem}.csv, .png and .pdf"))
