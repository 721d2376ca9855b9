"""A run's policy as a Hugging Face model, a shard at a time, with neither Ray nor DeepSpeed."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pepo_rl.errors import UserError
from pepo_rl.model import lora
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.model_files import INDEX, ModelFiles, locate_model
from pepo_rl.runs.checkpoints import WEIGHT_FILES, Checkpoint, checkpoint_to_read, saved_checkpoints
from pepo_rl.runs.files import replacing
from pepo_rl.runs.folder import RunFolder
from pepo_workers.sync.buckets import SHARD_BYTES, plan_buckets


@contextmanager
def model_folder(path: str, scratch: Path | None = None) -> Iterator[Path]:
    """A loadable folder for a hub id, a model's folder, a run or a checkpoint.

    A checkpoint, or an unfinished run's newest, is converted in a temporary folder under `scratch`.
    """
    given = Path(path).expanduser()
    checkpoint = checkpoint_to_read(given)
    if checkpoint is None:
        run = RunFolder(given)
        yield locate_model(str(run.model) if run.run_file.is_file() else path)
        return
    parent = scratch or Path(tempfile.gettempdir())
    with ExitStack() as stack:
        with _writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".pepo-model-", dir=parent)))
            _convert(checkpoint, folder)
        yield folder.resolve()


def export(source: Path, out: Path) -> Path:
    """Writes `out` whole or not at all. Returns what was exported: a checkpoint, or the final model."""
    checkpoint, run = checkpoint_to_read(source), RunFolder(source)
    if checkpoint is None and not run.run_file.is_file():
        raise UserError(f"{source} is neither a run's folder nor one of its checkpoints")
    if checkpoint is None:
        _check_final_model(run)
    with _writing(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"{out} exists already; name a new or empty folder")
        if out.resolve() == Path.cwd() or out.is_mount():
            raise UserError(f"{out} cannot be replaced whole; name a new folder inside it")
        if any(out.resolve().is_relative_to(own.resolve()) for own in (run.model, run.checkpoints)):
            raise UserError(f"{out} is one of the run's own folders; name another")
        with replacing(out.resolve()) as draft:
            if checkpoint:
                draft.mkdir()
                _convert(checkpoint, draft)
            else:
                shutil.copytree(run.model, draft)
    return checkpoint.path if checkpoint else run.model


def _check_final_model(run: RunFolder) -> None:
    model = ModelFiles(run.model)
    try:
        model.check_weights()
        _ = model.stop_ids  # which reads the tokenizer and the other small files
    except UserError as error:
        hint = "".join(f"; export {last.path} in its place" for last in saved_checkpoints(run)[-1:])
        raise UserError(f"{error}{hint}") from error


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"the model could not be written to {folder}: {error}") from error


def _convert(checkpoint: Checkpoint, out: Path) -> None:
    run = checkpoint.run
    settings = run.settings()
    rank, alpha = settings["learner"]["lora_rank"], settings["learner"]["lora_alpha"]
    dtype = _dtype(checkpoint)
    described = run.tokenizer
    model = (
        ModelFiles(described) if not rank and (described / "config.json").is_file() else _initial_model(run)
    )
    model.describe(out, dtype)

    trained = _homes(sorted(checkpoint.path.glob(WEIGHT_FILES)))
    whole = _homes(model.weight_files) if rank else trained
    shards = plan_buckets(((name, _shape(whole, name)) for name in whole), dtype, SHARD_BYTES)
    unmerged = lora.adapters(trained)
    homes: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(shards, 1):
        tensors = {name: _read(whole, name, dtype) for name, _ in shard}
        for name in unmerged.keys() & tensors.keys():
            b, a = (_read(trained, factor, dtype) for factor in unmerged.pop(name))
            tensors[name] = lora.merged(tensors[name], b, a, alpha)
        file = (
            f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        )
        save_file(tensors, out / file, {"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    if unmerged:
        raise UserError(f"{model.folder} has no {min(unmerged)} to merge the checkpoint's adapter into")
    if len(shards) > 1:
        (out / INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=2)
        )


def _dtype(checkpoint: Checkpoint) -> str:
    """The one of that step, as run.allow_changes may have brought another since."""
    for change in checkpoint.run.facts().get("changes", []):
        if change["name"] == "model.dtype" and change["after_step"] >= checkpoint.step:
            return change["was"]
    return checkpoint.run.settings()["model"]["dtype"]


def _initial_model(run: RunFolder) -> ModelFiles:
    facts, name = run.facts(), run.settings()["model"]["path"]
    found_at = facts.get("model_folder")  # a relative path or a hub id may mean another model by now
    try:
        model = ModelFiles(locate_model(found_at if found_at and Path(found_at).is_dir() else name))
    except UserError as error:
        raise UserError(f"the checkpoint needs the model that {run.path} started from: {error}") from error
    if facts.get("fingerprints", {}).get("model") not in (None, model.fingerprint):
        raise UserError(
            f"the checkpoint needs the model that {run.path} started from, but {name} has changed"
        )
    return model


def _homes(files: list[Path]) -> dict[str, Path]:
    """Each tensor's file."""
    homes: dict[str, Path] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            homes |= dict.fromkeys(file.keys(), path)
    return homes


def _shape(homes: Mapping[str, Path], name: str) -> tuple[int, ...]:
    with safe_open(homes[name], "pt") as file:
        return tuple(file.get_slice(name).get_shape())


def _read(homes: Mapping[str, Path], name: str, dtype: str) -> Tensor:
    with safe_open(homes[name], "pt") as file:  # opened anew each time, so that its pages are let go
        return file.get_tensor(name).to(DTYPES[dtype], copy=True)
