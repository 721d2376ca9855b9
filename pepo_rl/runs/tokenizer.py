"""Finds a run's tokenizer. It needs neither torch nor transformers, and never the network."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from pepo_rl.errors import UserError
from pepo_rl.runs.folder import RunFolder

_FILE = "tokenizer.json"


def run_tokenizer(folder: RunFolder) -> Tokenizer:
    """The run's own copy, or else that of its final model or of the model that it began from."""
    for path in _tokenizer_files(folder):
        if path.is_file():
            try:
                return Tokenizer.from_file(str(path))
            except Exception as error:  # tokenizers raises a bare Exception
                raise UserError(f"{path} cannot be read as a tokenizer: {error}") from error
    raise UserError(f"{folder.path} has no tokenizer/{_FILE}, and its model is not on this machine")


def _tokenizer_files(folder: RunFolder) -> Iterator[Path]:
    yield folder.tokenizer / _FILE
    yield folder.model / _FILE
    model = folder.settings().get("model")
    if isinstance(model, dict) and isinstance(name := model.get("path"), str):
        yield Path(name).expanduser() / _FILE
        try:
            cached = try_to_load_from_cache(name, _FILE)
        except ValueError:  # a folder's name, and no hub id
            return
        if isinstance(cached, str):
            yield Path(cached)
