"""`pepo data check` and `pepo data show`: a dataset as training would read it, with no engine."""

import argparse
import json
import os
import sys
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pepo_launch.settings.command_line import CommandLine, names_settings
from pepo_launch.settings.compose import unchecked_config
from pepo_launch.settings.overrides import given, quoted
from pepo_rl.config.data import DataConfig
from pepo_rl.config.reward import BUILT_IN
from pepo_rl.config.schema import Config
from pepo_rl.data.problems import Reading, SourceReader
from pepo_rl.data.sources import check_sources, resolve_sources
from pepo_rl.errors import UserError
from pepo_rl.records import Example
from pepo_rl.rewards.code.suites import has_tests
from pepo_rl.rollout.reading import reading_of
from pepo_rl.rollout.tools import tool_schemas
from pepo_rl.system.terminal import printable

if TYPE_CHECKING:
    from pepo_rl.data.prompts import PromptRenderer


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pepo data",
        description="check says how a dataset will be read and what is wrong with it; "
        "show prints its problems as read, one JSON line each.",
        epilog="The keys and the recipe are those of pepo train. With model.path, check also measures "
        "prompts in tokens.",
    )
    parser.add_argument("action", choices=("check", "show"))
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a file, folder, glob, hub id or built-in name; or a YAML file of settings",
    )
    parser.add_argument("settings", nargs="*", metavar="key=value", default=[], help="as for pepo train")
    parser.add_argument("--json", action="store_true", help="print check's report as one JSON object")
    arguments = parser.parse_intermixed_args(argv)
    words = _words(arguments.file, arguments.settings)
    config, typed = unchecked_config(words), given(words)
    if config.reward.function and config.reward.name in BUILT_IN:
        raise UserError(f"reward.function needs reward=custom, not reward={config.reward.name}")
    if config.data.response_column and not config.supervised:
        raise UserError("data.response_column needs method=sft")
    if "data.eval" not in typed and not names_settings(arguments.file):
        config.data.eval = None
    check_sources(config.data)
    reading = reading_of(config)
    if (
        reading.reward == "math"
        and reading.needs_reward
        and "reward" not in typed
        and _holds_programs(config.data)
    ):
        _say("the rows have tests and no answer, so they were read as with reward=code, which a run needs")
        reading = replace(reading, reward="code")
    if arguments.action == "show":
        _show(config.data, reading)
    else:
        _check(config.data, reading, _renderer(config) if "model.path" in typed else None, arguments.json)
    return 0


def _words(file: str, words: list[str]) -> list[str]:
    """Those of `pepo train data.train=FILE` or, for a file of settings, of `pepo train FILE`."""
    for word in words:
        if "=" not in word or word.startswith("data.train="):
            raise UserError(f"{word!r} is not key=value with a key of pepo train, other than data.train")
    # As in a source, the reward may be a function's name.
    words = [
        word.replace("=", ".function=", 1) if word.startswith("reward=") and ":" in word else word
        for word in words
    ]
    if names_settings(file):
        return CommandLine([file, *words]).words()
    is_mix = file[:1] + file[-1:] in ("[]", "{}") and not os.path.exists(file)
    return [f"data.train={file if is_mix else quoted(file)}", *words]


def _show(data: DataConfig, reading: Reading) -> None:
    for source in resolve_sources(data, "train", reading.reward):
        reader = SourceReader(source, "train", reading, data.system_prompt)
        for entry in reader:
            problem = entry.problem
            messages = [*problem.messages, *(problem.continuation if isinstance(problem, Example) else ())]
            print(_json({"id": problem.id, "messages": messages, "answer": problem.answer}))
            if entry.flaw:
                _say(f"{entry.file}, row {entry.row} is not trained on: {entry.flaw.cause}")
            elif reader.reward == "math" and problem.answer is None and reading.needs_reward:
                _say(f"{entry.file}, row {entry.row}: the row has no answer")
        for remark in reader.seen.remarks:
            _say(remark)
        for column in reader.seen.left_out:
            _say(f"the model does not see {column!r}, which would belong in the prompt")


def _check(data: DataConfig, reading: Reading, renderer: "PromptRenderer | None", as_json: bool) -> None:
    from pepo_rl.data.corpus import load_corpus

    corpus = load_corpus(data, reward=reading, renderer=renderer, seed=0)
    longest = corpus.longest_prompt if renderer else None
    if as_json:
        report = {"fingerprint": corpus.fingerprint, "longest_prompt": longest, "notes": corpus.notes}
        print(_json(corpus.counts | report))
        return
    print("\n".join(corpus.notes))
    if renderer:
        print(f"no remaining prompt is longer than {longest:,} tokens")
    else:
        print("prompt lengths were not checked; add model.path=MODEL for that")


def _holds_programs(data: DataConfig) -> bool:
    source, *others = resolve_sources(data, "train", "math")
    if others or source.reward or source.answer_column:
        return False
    reader = SourceReader(replace(source, reward="code"), "train", Reading("code"), None)
    with closing(iter(reader)) as entries:
        first = next(entries).problem
    return first.answer is None and has_tests(first.columns)


def _renderer(config: Config) -> "PromptRenderer":
    from pepo_rl.data.prompts import PromptRenderer
    from pepo_rl.model.files import locate_tokenizer

    if config.supervised:
        from pepo_launch.jobs.inputs import renderer_for
        from pepo_rl.model.files import ModelFiles, locate_model

        model = ModelFiles(locate_model(config.model.path, weights=False))
        return renderer_for(config, locate_tokenizer(config.model.path), model)
    tokenizer, tools = locate_tokenizer(config.model.path), tool_schemas(config.rollout)
    return PromptRenderer(tokenizer, config.model.thinking, config.data.prefill, tools)


def _json(value: Any) -> str:
    """Readable where that is safe: JSON's own escapes keep controls and line separators inert."""
    text = json.dumps(value, ensure_ascii=False)
    plain = printable(text) == text and len(text.splitlines()) == 1
    return text if plain and (sys.stdout.encoding or "").lower() == "utf-8" else json.dumps(value)


def _say(line: str) -> None:
    print(f"pepo: {printable(line)}", file=sys.stderr)
