"""What the analyses generate. Each job's folder is also an evaluation's."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from pepo_launch.jobs.evaluation import Job, open_job
from pepo_launch.jobs.export import model_folder
from pepo_launch.jobs.inputs import Inputs
from pepo_rl.config.schema import Config
from pepo_rl.errors import UserError
from pepo_rl.evaluation.subject import Subject
from pepo_rl.model.adapters import whole_model
from pepo_rl.model.files import ModelFiles
from pepo_rl.model.probe import probe
from pepo_rl.protocols import Engines
from pepo_rl.records import CreditedGroup
from pepo_rl.reports.analyses import intervention
from pepo_rl.runs.files import replacing, write_json
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import write_rollouts
from pepo_rl.runs.samples import Evaluation, write_samples
from pepo_workers.cluster import pools
from pepo_workers.specs import EngineSpec

log = logging.getLogger(__name__)


def sample_rollouts(config: Config, subject: Subject) -> RunFolder:
    """Saves the model's responses to data.eval in run.dir, unless they are there already."""
    with open_job("analysis", config, subject) as job, job.running():
        folder = job.folder
        if folder.scores_file.exists() and folder.rollouts_file(subject.steps).exists():
            log.info("Using the responses saved in %s", folder.path)
            return folder
        evaluations = job.score_model()
        with replacing(folder.tokenizer) as draft:
            job.inputs.model.tokenizer.save_pretrained(draft)
        write_rollouts(folder.rollouts_file(subject.steps), _uncredited(job.inputs, evaluations))
        for evaluation in evaluations:
            log.info("%s", evaluation.score.describe())
        return folder


def run_intervention(config: Config, checkpoint: str) -> tuple[RunFolder, list[intervention.Point]]:
    """model.path is the base model. Points that an earlier try saved in run.dir are not measured again."""
    with (
        open_job("analysis", config, Subject(config.model.path)) as job,
        model_folder(checkpoint, scratch=job.folder.path) as path,
    ):
        trained = whole_model(path, job.inputs.config.model.dtype)
        _check_pair(job.inputs, trained)
        with job.running(trained.fingerprint):
            return job.folder, _intervene(job, trained)


def _intervene(job: Job, trained: ModelFiles) -> list[intervention.Point]:
    inputs, folder = job.inputs, job.folder
    points_file = folder.path / "intervention.json"
    points = intervention.read_points(points_file)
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


def _check_pair(inputs: Inputs, trained: ModelFiles) -> None:
    if inputs.config.rollout.engine == "transformers":
        probe(trained.config)
    elif inputs.config.cluster.mode == "inline":  # they share global state, and corrupt each other's memory
        raise UserError(
            "the intervention needs two engines, and two of vLLM's cannot share a process; "
            "set cluster.mode=ray or rollout.engine=transformers"
        )
    trained.check_weights()
    base = inputs.model
    same_size = len({model.config.get_text_config().vocab_size for model in (base, trained)}) == 1
    if not same_size or base.tokenizer.get_vocab() != trained.tokenizer.get_vocab():
        raise UserError(
            "the checkpoint and the base model (model.path) have different vocabularies, "
            "so one cannot continue a response that the other began"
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
