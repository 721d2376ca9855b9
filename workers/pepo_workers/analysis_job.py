"""What the analyses generate, with engines and no learner. Each job's folder is also an evaluation's."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from pepo_rl.analysis import intervention
from pepo_rl.config import Config
from pepo_rl.errors import UserError
from pepo_rl.evaluation.evaluator import Evaluation, Evaluator, write_samples
from pepo_rl.evaluation.scores import Score
from pepo_rl.model.architecture import check_architecture
from pepo_rl.model_files import ModelFiles
from pepo_rl.protocols import Engines
from pepo_rl.records import CreditedGroup, Prompt
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.runs import lifecycle
from pepo_rl.runs.files import replacing, write_json
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import write_rollouts
from pepo_rl.settings_diff import decisive, digest
from pepo_rl.step.generation import Generator
from pepo_rl.user_code import source_digest
from pepo_workers.cluster import pools
from pepo_workers.evaluation_job import Subject
from pepo_workers.export import model_folder
from pepo_workers.inputs import Inputs, load_inputs, settle
from pepo_workers.specs import EngineSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    inputs: Inputs
    folder: RunFolder
    rewards: RewardPool
    subject: Subject

    def evaluate(self, engines: Engines, sets: Mapping[str, Sequence[Prompt]]) -> list[Evaluation]:
        generator = Generator(engines, self.rewards, self.inputs.model.decode)
        return Evaluator(self.inputs.config, sets, generator).evaluate()

    def add_scores(self, scores: Sequence[Score]) -> None:
        lines = [*self.folder.scores(), *({"step": self.subject.steps} | asdict(score) for score in scores)]
        with replacing(self.folder.scores_file) as draft:
            draft.write_text(
                "".join(json.dumps(line) + "\n" for line in {x["name"]: x for x in lines}.values())
            )


def sample_rollouts(config: Config, subject: Subject) -> RunFolder:
    """Saves the model's responses to data.eval in run.dir, unless they are there already."""
    with _job(config, subject) as job:
        inputs, folder = job.inputs, job.folder
        if folder.scores_file.exists() and folder.rollouts_file(subject.steps).exists():
            log.info("Using the responses saved in %s", folder.path)
            return folder
        with pools.open_engines(inputs.config, inputs.placement, inputs.engine_spec, folder.logs) as engines:
            evaluations = job.evaluate(engines, inputs.corpus.evals)
        write_rollouts(folder.rollouts_file(subject.steps), _uncredited(inputs, evaluations))
        write_samples(folder.samples(subject.steps), evaluations)
        with replacing(folder.tokenizer) as draft:
            inputs.model.tokenizer.save_pretrained(draft)
        job.add_scores([evaluation.score for evaluation in evaluations])
        for evaluation in evaluations:
            log.info("%s", evaluation.score.describe())
        return folder


def run_intervention(
    config: Config, subject: Subject, checkpoint: str
) -> tuple[RunFolder, list[intervention.Point]]:
    """model.path is the base model. Points that an earlier try saved in run.dir are not measured again."""
    with model_folder(checkpoint, scratch=_folder(config).path) as path:
        trained = ModelFiles(path)
        with _job(config, subject, trained) as job:
            return job.folder, _intervene(job, trained)


def _intervene(job: _Job, trained: ModelFiles) -> list[intervention.Point]:
    inputs, folder = job.inputs, job.folder
    points_file = folder.path / "intervention.json"
    saved = json.loads(points_file.read_bytes()) if points_file.exists() else []
    points = [intervention.Point(**point) for point in saved]
    if not (unfinished := [name for name in inputs.corpus.evals if intervention.missing(points, name)]):
        log.info("Using the results saved in %s", folder.path)
        return points
    specs = _sharing(inputs.engine_spec, trained)
    with pools.open_engine_pools(inputs.config, inputs.placement, specs, folder.logs) as (base, checkpoint):
        for name in unfinished:

            def evaluate(engines: Engines, name: str = name) -> Evaluation:
                return job.evaluate(engines, {name: inputs.corpus.evals[name]})[0]

            wanted = intervention.missing(points, name)
            for point, evaluation in intervention.measure(base, checkpoint, evaluate, inputs.config, wanted):
                write_samples(folder.path / "eval" / f"{point.by}-{point.asked_percent}", [evaluation])
                if (point.by, point.asked_percent) == intervention.BASE:
                    job.add_scores([evaluation.score])
                points.append(point)
                write_json(points_file, [asdict(point) for point in points])
                log.info("%s: %s", point.label, evaluation.score.describe())
    return points


def _sharing(base: EngineSpec, trained: ModelFiles) -> list[EngineSpec]:
    half = replace(base, gpu_memory=base.gpu_memory / 2, cpu_cache_gib=base.cpu_cache_gib / 2)
    return [half, replace(half, path=str(trained.folder), stop_ids=trained.stop_ids)]


@contextmanager
def _job(config: Config, subject: Subject, trained: ModelFiles | None = None) -> Iterator[_Job]:
    folder = _folder(config)
    config, placement = settle(config, trains=False)
    with model_folder(config.model.path, scratch=folder.path) as path:
        inputs = load_inputs(replace(config, model=replace(config.model, path=str(path))), placement)
        if trained:
            _check_pair(inputs, trained)
        corpus = inputs.corpus
        identity = digest(
            [
                decisive(asdict(config)),
                asdict(config.eval),
                [model.fingerprint for model in (inputs.model, trained) if model],
                corpus.fingerprint,
                sorted(map(source_digest, corpus.rewards)),
            ]
        )
        with RewardPool(config.reward, corpus.rewards) as rewards, lifecycle.claimed(folder):
            _check_free(folder, identity)
            facts = {"evaluation_of": asdict(subject), "analysis": identity, "data": corpus.counts}
            with lifecycle.running(folder, config, facts):
                yield _Job(inputs, folder, rewards, subject)


def _folder(config: Config) -> RunFolder:
    assert config.run.dir is not None
    return RunFolder(Path(config.run.dir).expanduser())


def _check_pair(inputs: Inputs, trained: ModelFiles) -> None:
    if inputs.config.rollout.engine == "transformers":
        check_architecture(trained.config)
    elif inputs.config.cluster.mode == "inline":  # they share global state, and corrupt each other's memory
        raise UserError(
            "the intervention needs two engines, and two of vLLM's cannot share a process; "
            "set cluster.mode=ray or rollout.engine=transformers"
        )
    base = inputs.model
    same_size = base.config.vocab_size == trained.config.vocab_size
    if not same_size or base.tokenizer.get_vocab() != trained.tokenizer.get_vocab():
        raise UserError(
            "the checkpoint and the base model (model.path) have different vocabularies, "
            "so one cannot continue the other's tokens"
        )


def _check_free(folder: RunFolder, identity: str) -> None:
    """Only this very analysis, or one that broke off before it had a result, may be written over."""
    if not folder.run_file.exists() or (held := folder.facts().get("analysis")) == identity:
        return
    if held is None:
        raise UserError(f"run.dir: {folder.path} holds a run or an evaluation; name a new or empty folder")
    if folder.scores_file.parent.exists():
        raise UserError(
            f"run.dir: {folder.path} holds an analysis with other settings, weights, data or reward; "
            "name a new or empty folder"
        )


def _uncredited(inputs: Inputs, evaluations: Sequence[Evaluation]) -> list[CreditedGroup]:
    """Numbered across the sets. Nothing is trained, so every advantage is 0."""
    groups: list[CreditedGroup] = []
    for evaluation in evaluations:
        for prompt, group in zip(inputs.corpus.evals[evaluation.score.name], evaluation.groups, strict=True):
            rollouts = tuple(replace(rollout, group=len(groups)) for rollout in group)
            credit = tuple(np.zeros(len(rollout.response_ids)) for rollout in group)
            groups.append(CreditedGroup(prompt, len(groups), 1, rollouts, np.zeros(len(group)), credit))
    return groups
