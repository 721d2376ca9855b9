"""Finds the teacher, and checks that it can score the student's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from pepo_rl.errors import UserError
from pepo_rl.model.adapters import whole_model
from pepo_rl.model.architecture import context_length
from pepo_rl.model.files import ModelFiles, locate_model
from pepo_rl.model.probe import probe


@cache
def teacher_config(path: str) -> Any:
    """Its transformers config. It fetches no weights."""
    with _as_teacher():
        config = ModelFiles(locate_model(path, weights=False)).config
        probe(config)
    return config


def load_teacher(path: str, dtype: str, student: ModelFiles) -> ModelFiles:
    with _as_teacher():
        teacher = whole_model(locate_model(path), dtype)
        if getattr(teacher.config, "quantization_config", None):
            raise UserError("model.path is quantized, which the learners cannot load")
        teacher.check_weights()
        theirs = teacher.tokenizer.get_vocab()
    ours = student.tokenizer.get_vocab()
    for token in sorted(ours.keys() | theirs.keys(), key=lambda token: (ours.get(token, len(ours)), token)):
        if ours.get(token) != theirs.get(token):
            places = (f"id {own[token]}" if token in own else "no id" for own in (ours, theirs))
            raise UserError(
                f"teacher.path has another tokenizer: the token {token!r:.60} has {next(places)} in the "
                f"model's, and {next(places)} in the teacher's"
            )
    return teacher


def check_context(teacher: ModelFiles, longest: int) -> None:
    if (context := context_length(teacher.config)) and context < longest:
        raise UserError(
            f"teacher.path has {context:,} positions, but a prompt and its response may have {longest:,} "
            "tokens; lower rollout.max_new_tokens or data.max_prompt_tokens"
        )


@contextmanager
def _as_teacher() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("model.path", "teacher.path")) from error
