"""Says what was read and what was left out, as lines for the user and as data for the run folder."""

import os
from typing import Any

from pepo_rl.data.prompt_set import PromptSet
from pepo_rl.data.vetting import Part


def describe(
    train: PromptSet, evals: dict[str, PromptSet], weights: list[float]
) -> tuple[list[str], dict[str, Any]]:
    notes: list[str] = []
    counts: dict[str, Any] = {"train": {}, "eval": {}}
    for part, size, weight in zip(train.parts, train.sizes(), weights, strict=True):
        share = weight / sum(weights)
        mix = f", {share:.0%} of the mix" if len(weights) > 1 else ""
        notes += _lines(part, f"{size:,} problems to train on{mix}")
        counts["train"][part.reader.name] = _counts(part) | {"problems": size, "share": share}
    for name, prompts in evals.items():
        counts["eval"][name] = {"problems": len(prompts), "fingerprint": prompts.fingerprint()}
        if name == prompts.parts[0].reader.name and prompts.parts is not train.parts:
            notes += _lines(prompts.parts[0], f"{len(prompts):,} problems to evaluate on")
            counts["eval"][name] |= _counts(prompts.parts[0])
        else:
            sources = ", ".join(part.reader.name for part in prompts.parts)
            notes.append(
                f"{name}: {len(prompts):,} problems to evaluate on, kept out of training, from {sources}"
            )
    if train.renderer and not train.renderer.templated:
        notes.append("the model has no chat template, so prompts are plain text")
    return notes, counts


def _lines(part: Part, outcome: str) -> list[str]:
    reader = part.reader
    names = [os.path.basename(file) for file in reader.files]
    more = f" and {len(names) - 3} more files" if len(names) > 3 else ""
    origin = f"in {', '.join(names[:3])}{more}" if names else "generated"
    answer = f"answer in {' or '.join(map(repr, reader.answer_columns))}, " if reader.answer_columns else ""
    first = (
        f"{outcome}, of {part.rows:,} rows {origin} "
        f"(prompt in {' or '.join(map(repr, reader.prompt_columns))}, {answer}reward {reader.reward})"
    )
    return [f"{reader.name}: {line}" for line in (first, *reader.remarks, *part.findings.lines())]


def _counts(part: Part) -> dict[str, Any]:
    reader = part.reader
    return {
        "files": reader.files,
        "prompt_columns": list(reader.prompt_columns),
        "answer_columns": list(reader.answer_columns),
        "reward": reader.reward,
        "rows": part.rows,
    } | part.findings.as_dict()
