"""One training job, from its settings to its final model."""

import itertools
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from safetensors.numpy import load_file

from pepo_rl.algorithm.objective import function_digests
from pepo_rl.algorithm.rules import CreditRule
from pepo_rl.config import Config
from pepo_rl.episodes.tools import episode_digests
from pepo_rl.errors import RunError
from pepo_rl.evaluation.evaluator import Evaluator, protocol
from pepo_rl.loop import train
from pepo_rl.model.architecture import shape_of
from pepo_rl.model.flops import training_flops
from pepo_rl.protocols import Pools
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.runs import lifecycle, resume
from pepo_rl.runs.changes import find_changes, fingerprints_in
from pepo_rl.runs.checkpointer import Checkpointer
from pepo_rl.runs.checkpoints import TRACKER_FILE, Checkpoint, drop_optimizer_state, newest_checkpoint
from pepo_rl.runs.files import replacing
from pepo_rl.runs.first_pass import initial_tracker
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.loggers import check_loggers
from pepo_rl.runs.recorder import Recorder
from pepo_rl.runs.supervisor import Supervisor
from pepo_rl.runs.writer import Writer
from pepo_rl.settings.secrets import check_secrets
from pepo_rl.step.credit_assignment import CreditAssigner
from pepo_rl.step.generation import Generator
from pepo_rl.step.sampler import Sampler
from pepo_rl.step.single_stream import SingleStream
from pepo_rl.step.stages import Stages
from pepo_rl.step.timer import StepTimer
from pepo_rl.step.updates import Updates
from pepo_rl.system.signals import Stop
from pepo_rl.user_code.loading import fixed_digests
from pepo_workers.cluster.pools import WorkerPools, open_pools
from pepo_workers.cluster.workers import LEARNER, LearnerLost, results
from pepo_workers.jobs.inputs import (
    Inputs,
    earlier_placement,
    find_hardware,
    load_inputs,
    open_rewards,
    settle,
)
from pepo_workers.planning.hardware import Hardware
from pepo_workers.planning.preflight import announce_slowness, fit_memory
from pepo_workers.specs import streams

log = logging.getLogger(__name__)


def run_job(config: Config) -> RunFolder:
    """Starts the run in `run.dir`, or resumes it. A finished one is left as it is."""
    folder = RunFolder.of(config)
    config = replace(config, run=replace(config.run, dir=config.run.dir or str(folder.path)))
    check_secrets(config)
    with Stop() as stop, fixed_digests(), ExitStack() as stack:
        with stop.at_once():
            revision, hardware = resume.hub_revision(folder, config), find_hardware(config)
            asked = config
            config, placement = settle(
                config, earlier_placement(folder, config), revision, hardware, trains=True
            )
            rule, functions = (
                CreditRule(config.credit),
                function_digests(config) | episode_digests(config.rollout),
            )
            check_loggers(config)
            resume.check_resumable(folder, config)
            rewards = stack.enter_context(open_rewards(config, trains=True))
            inputs = load_inputs(config, placement, revision, folder if resume.steps_done(folder) else None)
            rewards.check(inputs.rewards)
            if not resume.is_finished(folder, config.run.steps):
                inputs = _preflight(inputs, hardware)
            stack.enter_context(lifecycle.claimed(folder))
            facts = _facts(inputs, functions)
        resume.check_resumable(folder, config, fingerprints_in(facts))
        if resume.is_finished(folder, config.run.steps):
            log.info("%s is finished already", folder.path)
        else:
            changed = folder.samples(0).exists() and find_changes(folder, config, fingerprints_in(facts))
            checkpoint = _rewind(folder, changed=bool(changed))
            log.info("%s", _describe(config))
            with lifecycle.running(folder, config, facts, asked):
                with replacing(folder.tokenizer) as draft:
                    draft.mkdir()
                    inputs.model.describe(draft, config.model.dtype)
                _restarting(partial(_train, inputs, folder, rule, rewards, stop), config, folder, checkpoint)
        if config.checkpoint.drop_optimizer:
            drop_optimizer_state(folder)
    return folder


def _preflight(inputs: Inputs, hardware: Hardware) -> Inputs:
    """Makes room in memory, at each start. config.yaml keeps what was asked."""
    model, corpus, placement = inputs.model.config, inputs.corpus, inputs.placement
    config = fit_memory(inputs.config, placement, hardware, model, corpus.longest_train_prompt)
    problems = sum(map(len, corpus.evals.values()))
    responses = sum(len(prompts) * protocol(name, config)[0] for name, prompts in corpus.evals.items())
    announce_slowness(config, placement, hardware, model, problems, responses)
    return replace(inputs, config=config)


def _rewind(folder: RunFolder, *, changed: bool = False) -> Checkpoint | None:
    resume.check_checkpoints(folder)
    checkpoint, reached = newest_checkpoint(folder), resume.steps_done(folder)
    done = checkpoint.step if checkpoint else 0
    resume.rewind(folder, done, changed=changed)
    log.info("%s %s", f"Resuming after step {done} in" if done else "Run folder:", folder.path)
    if reached > done:
        log.info(
            "The run had reached step %d, but no checkpoint holds the steps from %d on", reached, done + 1
        )
    return checkpoint


def _restarting(
    attempt: Callable[[Checkpoint | None], None],
    config: Config,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
) -> None:
    """A learner holds a shard that no other has, so losing one means going back to the last checkpoint."""
    limit = config.cluster.max_restarts
    for restart in itertools.count(1):
        try:
            return attempt(checkpoint)
        except LearnerLost as loss:
            if restart > limit:
                raise RunError(f"{loss}. No restart is left (cluster.max_restarts={limit})") from loss
            log.warning("%s. Starting the workers again (%d of %d)", loss, restart, limit)
        checkpoint = _rewind(folder)


def _train(
    inputs: Inputs,
    folder: RunFolder,
    rule: CreditRule,
    rewards: RewardPool,
    stop: Stop,
    checkpoint: Checkpoint | None,
) -> None:
    config, corpus, done = inputs.config, inputs.corpus, checkpoint.step if checkpoint else 0
    if config.cluster.mode == "ray":
        torch.set_num_threads(1)  # the driver's tensors are tiny, and the cores are the workers'
    with ExitStack() as stack:
        with stop.at_once():
            world = stack.enter_context(inputs.open_world())
            pools = stack.enter_context(open_pools(config, inputs.placement, inputs.engine_spec, folder.logs))
            _check_loss(config, folder, pools)
            if checkpoint:
                pools.learners_turn()
                pools.learners.restore(checkpoint.path)
                pools.sync(version=done)
            generator = Generator(pools.engines, rewards, inputs.model.decode, config, world)
            stack.callback(generator.close)
            single_stream = _single_stream(inputs, pools, generator, checkpoint)
        credit = CreditAssigner(config, rule, pools.learners, single_stream)
        stream = streams(config, pools.shared, credit.needs_batch)
        timer = stack.enter_context(
            closing(StepTimer(folder.path / "trace.json" if config.run.trace else None))
        )
        writer = stack.enter_context(closing(Writer()))
        recorder = Recorder(config, folder, writer, done, pools.learners.peak_flops)
        stack.push(lambda _, error, __: recorder.close(failed=error is not None))
        stack.callback(pools.learners.close)  # before anything waits for a checkpoint that is being written
        flops = partial(training_flops, shape_of(inputs.model.config), lora=config.learner.lora_rank > 0)
        sampler = Sampler(config, (single_stream or corpus).draw, generator, timer, stream=stream)
        stages = Stages(sampler, credit, partial(Updates, config, pools.learners, timer, flops), timer)
        evaluator = Evaluator(config, corpus.evals, generator, {score["step"] for score in folder.scores()})
        checkpointer = Checkpointer(config, folder, pools, single_stream, writer)
        train(
            config,
            pools,
            stages,
            Supervisor(done, pools, evaluator, recorder, checkpointer, stop, generator.close),
        )
        writer.flush()  # a learner that is lost with the last checkpoint then fails the export
        if config.learner.lora_rank:
            with replacing(folder.adapter) as draft:
                results(pools.learners.call(LEARNER.export_adapter, draft.resolve()))
        with replacing(folder.model) as draft:
            draft.mkdir()
            pools.learners.export(draft)
            inputs.model.describe(draft, config.model.dtype)


def _check_loss(config: Config, folder: RunFolder, pools: WorkerPools) -> None:
    """Each learner imports it for itself, and again after a restart."""
    spec = config.loss.function
    if spec and set(results(pools.learners.call(LEARNER.loss_digest))) != {
        folder.facts()["fingerprints"]["loss"]
    }:
        raise RunError(
            f"the loss {spec} was edited while in use, or differs between nodes; restore its file and those "
            "that it imports, or start again with the new ones"
        )


def _single_stream(
    inputs: Inputs, pools: Pools, generator: Generator, checkpoint: Checkpoint | None
) -> SingleStream | None:
    config = inputs.config
    if config.advantage.name != "tracker":
        return None
    if checkpoint:
        return SingleStream.restored(
            config, inputs.corpus, pools.learners, load_file(checkpoint.path / TRACKER_FILE)
        )
    tracker = initial_tracker(config, inputs.corpus, generator, inputs.model.fingerprint)
    return SingleStream(config, inputs.corpus, pools.learners, tracker)


def _describe(config: Config) -> str:
    rollout, credit = config.rollout, config.credit.function or config.credit.name
    return (
        f"Training {config.model.path} with {credit} credit (recipe={config.recipe}): "
        f"{config.run.steps} steps of {rollout.prompts_per_step} prompts × {rollout.group_size} responses, "
        f"at most {rollout.max_new_tokens} tokens each"
    )


def _facts(inputs: Inputs, functions: dict[str, str]) -> dict[str, Any]:
    """For run.json."""
    return {
        "fingerprints": {
            "model": inputs.model.fingerprint,
            "architecture": inputs.model.architecture,
            "data": inputs.corpus.fingerprint,
            "reward": inputs.corpus.reward_fingerprint,
            **functions,
        },
        "model_folder": str(inputs.model.folder),
        "data": inputs.corpus.counts,
        "placement": asdict(inputs.placement),
    }
