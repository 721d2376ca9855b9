"""How many workers there are and where they go, from the settings and the devices found."""

import importlib.util
from dataclasses import dataclass, replace

from pepo_rl.config import Config
from pepo_rl.errors import UserError


@dataclass(frozen=True)
class Placement:
    device: str  # cpu or cuda
    engines: int
    learners: int
    shared: bool  # the pools take turns on the same devices
    engine_threads: int  # for each of an engine's tensor-parallel workers
    learner_threads: int

    def describe(self) -> str:
        devices = "GPUs" if self.device == "cuda" else "cores"
        sharing = f"taking turns on the same {devices}" if self.shared else f"on {devices} of their own"
        return f"{self.engines} engine(s) and {self.learners} learner(s), {sharing}"


@dataclass(frozen=True)
class Hardware:
    """Totals over the nodes that workers can go on."""

    gpus: int
    cores: int
    nodes: int = 1


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def place(config: Config, gpus: int, cores: int, nodes: int = 1, *, trains: bool = True) -> Placement:
    """With `trains` false, as for an evaluation, the engines get everything."""
    width, inline = config.rollout.tensor_parallel, config.cluster.mode == "inline"
    gpus = min(gpus, 1) if inline else gpus
    shared = config.cluster.share_devices
    if shared is None:
        shared = gpus == 1 or (gpus == 0 and nodes == 1 and not config.run.max_staleness)
    shared = shared and trains
    if shared and config.run.max_staleness:
        raise UserError(
            "run.max_staleness above 0 needs the engines to generate while the learners train, but the pools "
            "take turns on the same device; use more GPUs with cluster.mode=ray, or run.max_staleness=0"
        )

    engines, learners = config.rollout.workers, config.learner.workers if trains else 0
    if not gpus:
        engines, learners = engines or 1, 1 if learners is None else learners
    elif shared:
        if width > 1:
            raise UserError("rollout.tensor_parallel above 1 needs GPUs that the learners do not share")
        engines, learners = engines or gpus, learners or gpus
    else:
        if learners is None:  # half of them, and any that no whole engine would fit on
            learners = max(1, gpus - width * (engines or max(1, (gpus + 1) // 2 // width)))
        engines = engines or max(1, (gpus - learners) // width)
    needed = max(engines, learners) if shared else engines * width + learners
    if gpus and needed > gpus:
        raise UserError(
            f"rollout.workers={engines} of rollout.tensor_parallel={width} and learner.workers={learners} "
            f"need {needed} GPUs, but {gpus} can be used"
        )

    engine_cores, learner_cores = (cores, cores) if shared or not trains else (cores - cores // 2, cores // 2)
    threads = (engine_cores // (engines * width), learner_cores // max(learners, 1))
    engine_threads, learner_threads = (max(1, min(count, cores // nodes)) for count in threads)
    return Placement("cuda" if gpus else "cpu", engines, learners, shared, engine_threads, learner_threads)


def resolve(config: Config, placement: Placement) -> Config:
    """The settings with every `auto` decided."""
    engine, dtype = config.rollout.engine, config.model.dtype
    installed = importlib.util.find_spec("vllm") is not None
    if engine == "vllm" and not installed:
        raise UserError("rollout.engine=vllm, but vLLM is not installed; `make vllm` installs it")
    if engine == "auto":
        engine = "vllm" if installed else "transformers"
    if engine != "vllm" and config.rollout.tensor_parallel > 1:
        raise UserError("rollout.tensor_parallel above 1 needs rollout.engine=vllm")
    beside_learner = config.cluster.mode == "inline" and placement.learners
    if engine == "vllm" and placement.device == "cuda" and config.run.deterministic and beside_learner:
        raise UserError(
            "run.deterministic with vLLM on a GPU needs cluster.mode=ray: vLLM replaces torch's kernels "
            "throughout its process, the learner's too. Inline, use rollout.engine=transformers"
        )
    if dtype == "auto":
        dtype = "bf16" if placement.device == "cuda" else "fp32"
    rollout = replace(
        config.rollout,
        engine=engine,
        workers=placement.engines,
        gpu_memory=config.rollout.gpu_memory or (0.6 if placement.shared else 0.85),
    )
    learner = replace(config.learner, workers=placement.learners or None)
    return replace(config, model=replace(config.model, dtype=dtype), rollout=rollout, learner=learner)
