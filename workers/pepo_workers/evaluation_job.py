"""One evaluation of a model, with engines and no learner. Its folder is laid out as a run's is."""

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pepo_rl.config import Config
from pepo_rl.errors import UserError
from pepo_rl.evaluation.evaluator import Evaluator, write_samples
from pepo_rl.evaluation.scores import Score
from pepo_rl.redaction import redacted
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.runs import lifecycle
from pepo_rl.runs.files import replacing
from pepo_rl.runs.folder import RunFolder
from pepo_rl.settings_diff import decisive
from pepo_rl.step.generation import Generator
from pepo_workers.cluster.pools import open_engines
from pepo_workers.export import model_folder
from pepo_workers.inputs import load_inputs, settle


@dataclass(frozen=True)
class Subject:
    """What is evaluated: `model`, after `steps` of a run's training."""

    model: str
    steps: int = 0


def run_evaluation(config: Config, subject: Subject) -> tuple[RunFolder, list[Score]]:
    assert config.run.dir is not None
    folder = RunFolder(Path(config.run.dir).expanduser())
    config, placement = settle(config, trains=False)
    _check_free(folder, config, subject)
    with ExitStack() as stack:
        # A checkpoint is converted beside the results, where every node of a cluster can read it.
        model = stack.enter_context(model_folder(config.model.path, scratch=folder.path))
        inputs = load_inputs(replace(config, model=replace(config.model, path=str(model))), placement)
        corpus = inputs.corpus
        rewards = stack.enter_context(RewardPool(config.reward, corpus.rewards))
        stack.enter_context(lifecycle.claimed(folder))
        _check_free(folder, config, subject)
        facts = {"evaluation_of": asdict(subject), "data": corpus.counts, "placement": asdict(placement)}
        with lifecycle.running(folder, config, facts):
            with open_engines(config, placement, inputs.engine_spec, folder.logs) as engines:
                generator = Generator(engines, rewards, inputs.model.decode)
                evaluations = Evaluator(config, corpus.evals, generator).evaluate()
            write_samples(folder.samples(subject.steps), evaluations)
            scores = [evaluation.score for evaluation in evaluations]
            with replacing(folder.scores_file) as draft:
                draft.write_text(
                    "".join(json.dumps({"step": subject.steps} | asdict(s)) + "\n" for s in scores)
                )
    return folder, scores


def _check_free(folder: RunFolder, config: Config, subject: Subject) -> None:
    """Only an evaluation that broke off, or this very one, may be written over."""
    if not folder.run_file.exists():
        return
    facts, advice = folder.facts(), "name another, or leave run.dir out"
    if "evaluation_of" not in facts:
        raise UserError(
            f"run.dir: {folder.path} holds a training run, and an evaluation needs its own folder; {advice}"
        )
    if folder.scores_file.exists():
        before, now = folder.settings(), redacted(asdict(config))
        same = decisive(before) == decisive(now) and before.get("eval") == now["eval"]
        if not same or facts["evaluation_of"] != asdict(subject):
            raise UserError(f"run.dir: {folder.path} holds an evaluation with other settings; {advice}")
