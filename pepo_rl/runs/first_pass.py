"""The tracker's first pass over every prompt. It is costly, so it is cached, and shared between runs."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from pepo_rl.config import Config
from pepo_rl.data.corpus import Corpus, reward_digest
from pepo_rl.episodes.tools import episode_digests
from pepo_rl.records import Floats, Order
from pepo_rl.rewards.health import VerdictWatch
from pepo_rl.runs.files import replacing
from pepo_rl.runs.folder import RunFolder
from pepo_rl.seeds import derive_seed
from pepo_rl.settings.diff import chosen
from pepo_rl.step.generation import Generator
from pepo_rl.step.sampler import training_sampling
from pepo_rl.step.single_stream import tracked_score

log = logging.getLogger(__name__)

_PROMPTS_AT_ONCE = 1024  # bounds the driver's memory, and the work that an interruption loses


def first_pass(config: Config, corpus: Corpus, generator: Generator, model_fingerprint: str) -> Floats:
    """Each prompt's summed score over `advantage.first_pass` rollouts of the initial policy."""
    count, samples = len(corpus.train), config.advantage.first_pass
    if not samples:
        return np.zeros(count)
    path = _cache_file(config, corpus, model_fingerprint)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        log.warning(
            "%s is read-only, so no other run can share this first pass (advantage.cache_dir)", path.parent
        )
        path = RunFolder.of(config).path / path.name
    log.info("Tracker: the first pass is kept in %s", path)
    watch = VerdictWatch(config.reward)
    with FileLock(path.with_suffix(".lock")):  # a run that needs the same pass waits, and then reads it
        successes = _read(path, count)
        for start in tqdm(range(len(successes), count, _PROMPTS_AT_ONCE), "first pass", disable=None):
            # The run's seed is left out, so that a run gets the same counts whichever run made them.
            orders = [
                Order(
                    corpus.train[index],
                    index,
                    tuple(derive_seed("first pass", index, sample) for sample in range(samples)),
                    training_sampling(config),
                )
                for index in range(start, min(start + _PROMPTS_AT_ONCE, count))
            ]
            groups = [future.result() for future in generator.start(orders)]
            watch.observe(rollout for group in groups for rollout in group)
            successes = np.append(successes, [sum(map(tracked_score, group)) for group in groups])
            with replacing(path) as draft, draft.open("wb") as file:
                np.save(file, successes)
            with replacing(RunFolder.of(config).first_pass_file) as draft:
                draft.write_text(f"{len(successes)} of {count} prompts\n")
    return successes


def _read(path: Path, count: int) -> Floats:
    try:
        successes = np.load(path)
        if successes.ndim == 1 and len(successes) <= count:
            return successes
    except FileNotFoundError:
        return np.zeros(0)
    except (OSError, ValueError, EOFError):
        pass
    log.warning("%s is damaged, so the first pass is made again", path)
    return np.zeros(0)


def _cache_file(config: Config, corpus: Corpus, model_fingerprint: str) -> Path:
    reward = {key: value for key, value in chosen(asdict(config)).items() if key.startswith("reward.")}
    reward.pop("reward.function", None)  # the key uses its source code, not its path
    facts = [
        model_fingerprint,
        config.model.thinking,
        corpus.fingerprint,
        asdict(training_sampling(config)),
        config.advantage.first_pass,
        reward,
        [reward_digest(source["reward"]) for source in corpus.counts["train"].values()],
        *([config.data.prefill, config.rollout.stop] if config.data.prefill or config.rollout.stop else []),
        *([digests, config.rollout.max_turns] if (digests := episode_digests(config.rollout)) else []),
    ]
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pepo"
    return Path(config.advantage.cache_dir or default).expanduser() / f"first-pass-{key}.npy"
