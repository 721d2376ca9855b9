"""pepo eval key=value ...

Scores model.path, which is a hub id, a model's folder, a run's folder or a checkpoint, on data.eval, and
saves every graded sample under run.dir. For example:

  pepo eval recipe=qwen3_4b                              the untrained model, beside the paper's scores
  pepo eval model.path=runs/mine                         a run's final model, with the run's own settings
  pepo eval model.path=runs/mine/checkpoints/step-000100
  pepo eval model.path=runs/mine data.eval=[aime24,mine.jsonl] eval.samples=32 eval.temperature=0.6
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from pepo_launch.columns import aligned
from pepo_launch.compose import given, load_config, overridden, saved_config
from pepo_launch.console import show_messages
from pepo_rl.config import Config
from pepo_rl.data.sources import find_files, on_hub, settle
from pepo_rl.errors import UserError
from pepo_rl.evaluation.published import BENCHMARKS, MEAN, UNTRAINED, papers_model, papers_scores
from pepo_rl.evaluation.scores import Score
from pepo_rl.runs.checkpoints import checkpoint_to_read
from pepo_rl.runs.folder import RunFolder
from pepo_rl.settings_diff import decisive, digest
from pepo_rl.terminal import printable

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return 0
    show_messages()
    config, trained = settings(argv)
    for source in settle(config.data, "eval", config.reward.spec):
        if not on_hub(source):
            find_files(source, "eval")

    from pepo_workers.evaluation_job import Subject, run_evaluation  # slow, and a mistake should not wait

    subject = Subject(trained.model.path, trained.run.steps) if trained else Subject(config.model.path)
    config.run.dir = config.run.dir or _default_folder(config, subject.steps)
    folder, scores = run_evaluation(config, subject)
    print(_table(config, scores, trained))
    print(printable(f"The graded samples are in {folder.samples(subject.steps)}"))
    if cut := [score.name for score in scores if score.truncated > 0.5]:
        limit = config.rollout.max_new_tokens
        log.warning("most responses to %s were cut off at rollout.max_new_tokens=%d", ", ".join(cut), limit)
    return 0


def settings(words: Sequence[str]) -> tuple[Config, Config | None]:
    """The evaluation's settings and, where model.path is a run or a checkpoint, that run's to that step."""
    keys = given(words)
    asked = load_config([f"{key}={keys[key]}" for key in ("model.path", "data.eval") if key in keys])
    path = Path(asked.model.path).expanduser()
    checkpoint = checkpoint_to_read(path)
    run = checkpoint.run if checkpoint else RunFolder(path)
    if not run.run_file.is_file():
        named = {source.name or source.path for source in asked.data.sources("eval")}
        if "recipe" not in keys and named & {*BENCHMARKS, "livecodebench"}:
            # The default recipe's short, greedy responses would say nothing about a benchmark.
            words = ["recipe=paper", *words]
        return load_config(words), None

    if of_training := [key for key in keys if key.partition(".")[0] in ("method", "advantage", "credit")]:
        raise UserError(f"{of_training[0]} is a setting of training, and {run.path} is trained already")
    trained = saved_config(run.settings())
    if checkpoint:
        trained.run.steps = checkpoint.step
        log.info("Evaluating %s", checkpoint.path)
    base = replace(
        trained,
        rollout=replace(trained.rollout, workers=None, tensor_parallel=1, gpu_memory=None),  # of that machine
        learner=replace(trained.learner, workers=None),
        run=replace(trained.run, dir=None),
        cluster=replace(trained.cluster, address=None),
    )
    if "recipe" in keys:
        base = _with_protocol(base, load_config([f"recipe={keys['recipe']}"]))
    config = overridden(base, [word for word in words if "recipe" not in given([word])])
    config.model.path = str(checkpoint.path if checkpoint else run.model)
    return config, trained


def _with_protocol(run: Config, recipe: Config) -> Config:
    """A run's settings with a recipe's evaluation sets, wording, sampler and reward."""
    sampler = {
        key: getattr(recipe.rollout, key) for key in ("max_new_tokens", "temperature", "top_p", "top_k")
    }
    if recipe.data.eval == "auto":
        raise UserError(f"recipe={recipe.recipe} names no evaluation sets; leave it out to use the run's own")
    return replace(
        run,
        data=replace(recipe.data, train=run.data.train),
        reward=recipe.reward,
        eval=recipe.eval,
        rollout=replace(run.rollout, **sampler),
    )


def _default_folder(config: Config, steps: int) -> str:
    path = Path(config.model.path)
    if steps:  # RUN/model or RUN/checkpoints/STEP
        path = next(parent for parent in path.absolute().parents if RunFolder(parent).run_file.is_file())
    name = re.sub(r"[^\w.-]+", "-", (path.resolve() if steps else path).name, flags=re.ASCII)[:100]
    return f"runs/eval-{name}-{digest([decisive(asdict(config)), asdict(config.eval), steps])}"


def _table(config: Config, scores: Sequence[Score], trained: Config | None) -> str:
    from pepo_rl.evaluation.evaluator import protocol

    origin, method = (trained, trained.method) if trained else (config, UNTRAINED)
    model = papers_model(origin.recipe, origin.model.path)
    paper = papers_scores(origin.recipe, model, method) if model else {}
    rows = [["set", "problems", "k", "avg@k", "± s.e.", "pass@k", "truncated", "paper"]]
    notes = []
    for score in scores:
        error = None if score.standard_error is None else 100 * score.standard_error
        figures = (
            100 * score.accuracy,
            error,
            100 * score.pass_at[str(score.samples)],
            100 * score.truncated,
        )
        counts = [score.name, str(score.problems), str(score.samples)]
        rows.append([*counts, *map(_figure, (*figures, paper.get(score.name)))])
        for column, parts in score.breakdown.items():
            rows += [[f"  {column}: {part}", "", "", _figure(100 * value)] for part, value in parts.items()]
        sampling = protocol(score.name, config)[1]
        sampler = f"temperature {sampling.temperature:g}, top-p {sampling.top_p:g}"
        sampler = sampler if sampling.temperature else "greedy"
        notes.append(f"{score.name}: {sampler}, at most {sampling.max_new_tokens} tokens")
        if score.verifier_failures:
            notes[-1] += f"; the verifier failed on {score.verifier_failures} responses, which scored 0"
    if len(scores) > 1:
        comparable = {score.name for score in scores} == set(BENCHMARKS)
        mean = _figure(100 * fmean(score.accuracy for score in scores))
        rows.append([MEAN, "", "", mean, "", "", "", _figure(paper.get(MEAN) if comparable else None)])
    if any(cell for row in rows[1:] for cell in row[7:]):
        notes.append(f"paper: {model}, {method}, as published by Kim and Kwak (arXiv 2609.39402)")
    else:
        rows[0].pop()
    heading = "In percent; the standard error is over problems."
    return "\n".join([aligned(rows), "", heading, *map(printable, notes)])


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
