"""`pepo plan`: what a run would do and need. It starts nothing, and reads only the model's config."""

from __future__ import annotations

import argparse
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pepo_launch.cells import Sweep, expand
from pepo_launch.compose import load_config
from pepo_launch.console import show_messages
from pepo_launch.launcher import launcher_settings
from pepo_rl.allowance import count_cores, main_memory
from pepo_rl.config import Config
from pepo_rl.data.sources import check_sources
from pepo_rl.errors import UserError
from pepo_rl.model.architecture import check_architecture
from pepo_rl.model_files import ModelFiles, locate_model
from pepo_rl.runs.folder import RunFolder
from pepo_rl.terminal import printable
from pepo_workers.placement import Placement, count_gpus, place, resolve

if TYPE_CHECKING:
    from pepo_workers.footprint import Disk, Footprint

_SMALLER_LEARNER = (
    "lower learner.max_tokens_per_micro_batch, or set learner.activation_checkpointing=true, "
    "learner.offload_optimizer=true or learner.lora_rank"
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pepo plan",
        description="Prints a run's batch, placement, memory and disk, and warns of what will not fit.",
    )
    parser.add_argument("settings", nargs="*", metavar="key=value", default=[], help="as for pepo train")
    parser.add_argument("-m", "--multirun", action="store_true", help="plan a sweep, and total its disk")
    parser.add_argument(
        "--gpus", type=int, metavar="N", help="plan for this many GPUs, not for those found here"
    )
    parser.add_argument("--gpu-gib", type=float, metavar="GIB", help="the memory of each, in GiB")
    arguments = parser.parse_intermixed_args(argv)
    show_messages()
    if arguments.multirun:
        sections = _plan_sweep(expand(arguments.settings), *_devices(arguments.gpus, arguments.gpu_gib))
    else:
        config = load_config(arguments.settings)
        sections, disk = _plan_run(config, *_devices(arguments.gpus, arguments.gpu_gib))
        sections["Disk (estimated)"] = [
            f"at most {_gib(disk.total)} = checkpoints {_gib(disk.checkpoints)} + model {_gib(disk.model)} "
            f"+ rollouts {_gib(disk.rollouts)}",
            *_room(RunFolder.of(config).path, disk.total),
        ]
    print(printable("\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())))
    return 0


def _plan_sweep(sweep: Sweep, gpus: int, gpu: int | None) -> dict[str, list[str]]:
    launcher_settings(sweep.launcher, sweep.folder)
    lines, total = [], 0
    for cell in sweep.cells:
        try:
            sections, disk = _plan_run(load_config(cell.words), gpus, gpu)
        except UserError as error:
            raise UserError(f"{cell.name}: {error}") from error
        total += disk.total
        lines.append(f"{cell.name}: at most {_gib(disk.total)}")
        lines += [f"  {line}" for part in sections.values() for line in part if line.startswith("Warning")]
    return {
        f"Cells in {sweep.folder}": lines,
        "Disk (estimated)": [
            f"at most {_gib(total)} for {len(sweep.cells):,} cell(s)",
            *_room(sweep.folder, total),
        ],
    }


def _plan_run(config: Config, gpus: int, gpu: int | None) -> tuple[dict[str, list[str]], Disk]:
    check_sources(config.data)
    placement = place(config, gpus, count_cores())
    config = resolve(config, placement)
    model = ModelFiles(locate_model(config.model.path, weights=False)).config
    check_architecture(model)

    from pepo_workers.footprint import Footprint  # loads torch, which a misspelt key should not wait for

    footprint = Footprint(config, model)
    size = f"{footprint.parameters:,} parameters, {footprint.trainable:,} trained, in {config.model.dtype}"
    devices = (
        f"{gpus} GPU(s) of {_gib(gpu)}"
        if gpu
        else f"no GPU (plan for some with --gpus), {count_cores()} cores"
    )
    sections = {
        "Run": [f"{config.method} on {config.model.path}", size],
        "Batch": list(_batch(config, footprint)),
        "Placement": [devices, f"{config.rollout.engine}: {placement.describe()}"],
        "Memory (estimated)": list(_memory(config, placement, footprint, gpu)),
    }
    if footprint.longest >= (context := getattr(model, "max_position_embeddings", None) or math.inf):
        sections["Batch"].append(
            f"Warning: the model has {context:,} positions, so a prompt of more than "
            f"{max(0, context - config.rollout.max_new_tokens - 1):,} tokens will not fit; "
            "lower rollout.max_new_tokens or data.max_prompt_tokens"
        )
    return sections, footprint.disk()


def _devices(count: int | None, gib: float | None) -> tuple[int, int | None]:
    """How many GPUs, and the bytes of each."""
    if (count or 0) < 0 or not (gib is None or 0 < gib < math.inf):
        raise UserError("--gpus must be 0 or more, and --gpu-gib above 0")
    count = count_gpus() if count is None else count
    if not count:
        if gib:
            raise UserError("--gpu-gib needs --gpus, to say how many GPUs there are")
        return 0, None
    if gib:
        return count, int(gib * 2**30)
    if not count_gpus():
        raise UserError("there is no GPU here to take the size from; add --gpu-gib, such as --gpu-gib 140")

    import torch

    return count, min(torch.cuda.get_device_properties(i).total_memory for i in range(count_gpus()))


def _batch(config: Config, footprint: Footprint) -> Iterator[str]:
    rollout, updates, steps = config.rollout, config.learner.updates_per_step, config.run.steps
    prompts, responses = rollout.prompts_per_step, rollout.prompts_per_step * rollout.group_size
    tokens = responses * rollout.max_new_tokens
    groups = sorted({prompts // updates, -(-prompts // updates)})
    per_update = " or ".join(f"{count * rollout.group_size:,}" for count in groups)
    product = f"{prompts:,} prompts × {rollout.group_size} = {responses:,} responses"
    yield f"a step: {product}, at most {tokens:,} tokens"
    yield f"its updates: {updates}, of {per_update} responses"
    yield f"a micro-batch: at most {footprint.row_tokens:,} tokens"
    yield f"the run: {steps:,} steps, {steps * prompts:,} prompts drawn, at most {steps * updates:,} updates"
    if config.advantage.name == "tracker" and config.advantage.first_pass:
        yield f"before it, unless cached: {config.advantage.first_pass} responses to every training prompt"


def _memory(config: Config, placement: Placement, footprint: Footprint, gpu: int | None) -> Iterator[str]:
    from pepo_workers.footprint import PROCESS_OVERHEAD

    learner, engine = footprint.learner(), footprint.engine(gpu)
    yield (
        f"a learner: {_gib(learner.peak)} = weights {_gib(learner.weights)} "
        f"+ optimizer {_gib(learner.optimizer)} + gradients {_gib(learner.gradients)} "
        f"+ working {_gib(max(learner.activations, learner.update))}"
    )
    yield (
        f"an engine: {_gib(engine.peak)} = weights {_gib(engine.weights)} + cache {_gib(engine.cache)} "
        f"+ working {_gib(engine.scratch)}"
    )
    yield f"its cache: room for {engine.sequences:,} sequences of the longest, {footprint.longest:,} tokens"
    if not engine.sequences:
        key = "rollout.gpu_memory" if gpu else "rollout.cpu_cache_gib"
        yield f"Warning: the longest sequence will not fit in an engine's share of memory; raise {key}"

    if gpu is None:
        devices = placement.engines * config.rollout.tensor_parallel
        total = placement.learners * (learner.peak + learner.offloaded + PROCESS_OVERHEAD)
        total += devices * (engine.peak + PROCESS_OVERHEAD)
        room, needs = main_memory(), {"main memory": (total, _SMALLER_LEARNER)}
    else:
        room, shared = gpu, placement.shared
        overhead = PROCESS_OVERHEAD * (2 if shared else 1)
        names = (
            ["the learner's turn", "the engine's turn"] if shared else ["a learner's GPU", "an engine's GPU"]
        )
        needs = {
            names[0]: (learner.peak + overhead, _SMALLER_LEARNER),
            names[1]: (
                engine.peak + shared * learner.asleep + overhead,
                "lower rollout.gpu_memory, or use more GPUs",
            ),
        }
        if learner.offloaded:
            yield f"in main memory: {_gib(placement.learners * learner.offloaded)} of optimizer state"
    for name, (need, advice) in needs.items():
        yield f"{name}: {_gib(need)} of {_gib(room)}, counting {_gib(PROCESS_OVERHEAD)} for each process"
        if need > 0.9 * room:
            yield f"Warning: this {'will' if need > room else 'may'} not fit; {advice}"


def _room(folder: Path, needed: int) -> Iterator[str]:
    folder = folder.expanduser().absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    yield f"free in {existing}: {_gib(free)}"
    if needed > free:
        yield "Warning: this will not fit; change run.dir, checkpoint.keep or run.save_rollouts_every"


def _gib(size: int) -> str:
    return f"{size / 2**30:,.{1 if size >= 10 * 2**30 else 2}f} GiB"
