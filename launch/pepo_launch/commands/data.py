"""`pepo data check` and `pepo data show`: a dataset as training would read it, with no engine."""

import argparse
import json
import os
import sys
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pepo_launch.settings.subset import with_settings
from pepo_rl.config import Config, ModelConfig
from pepo_rl.data.problems import SourceReader
from pepo_rl.data.questions import has_tests
from pepo_rl.data.settings import DataConfig
from pepo_rl.data.sources import check_sources, settle
from pepo_rl.errors import UserError
from pepo_rl.rewards.settings import names_a_reward
from pepo_rl.system.terminal import printable

if TYPE_CHECKING:
    from pepo_rl.data.prompts import PromptRenderer

_DATA_KEYS = [f"data.{field.name}" for field in fields(DataConfig) if field.name != "train"]
_REWARD_KEYS = ["reward", "reward.function"]
_KEYS = [*_DATA_KEYS, *_REWARD_KEYS, "model.path", "model.thinking"]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pepo data",
        description="check says how a dataset will be read and what is wrong with it; "
        "show prints its problems as read, one JSON line each.",
        epilog=f"The keys are {', '.join(_KEYS)}. With model.path, check also measures prompts in tokens.",
    )
    parser.add_argument("action", choices=("check", "show"))
    parser.add_argument("file", metavar="FILE", help="a file, folder, glob, hub id or built-in name")
    parser.add_argument("settings", nargs="*", metavar="key=value", default=[], help="as for pepo train")
    parser.add_argument("--json", action="store_true", help="print check's report as one JSON object")
    arguments = parser.parse_intermixed_args(argv)
    typed = dict(word.partition("=")[::2] for word in arguments.settings)
    config = _config(arguments.file, arguments.settings)
    check_sources(config.data)
    reward = _reward(typed, config.data)
    if arguments.action == "show":
        _show(config.data, reward)
    else:
        renderer = _renderer(config.model, config.data.prefill) if "model.path" in typed else None
        _check(config.data, reward, renderer, arguments.json)
    return 0


def _config(file: str, words: list[str]) -> Config:
    config = Config(data=DataConfig(train=file, eval=None))
    if file[:1] + file[-1:] in ("[]", "{}") and not os.path.exists(file):
        config = with_settings(config, [f"data.train={file}"], ["data.train"])
    # No reward is run here, so `reward=custom` needs no function.
    others = [word for word in words if not word.startswith(tuple(f"{key}=" for key in _REWARD_KEYS))]
    return with_settings(config, others, _KEYS)


def _show(data: DataConfig, reward: str) -> None:
    for source in settle(data, "train", reward):
        reader = SourceReader(source, "train", reward, data.system_prompt)
        for entry in reader:
            problem = entry.problem
            print(_json({"id": problem.id, "messages": problem.messages, "answer": problem.answer}))
            if doubt := reader.doubt(entry):
                _say(f"{entry.file}, row {entry.row}: {doubt}")
        for remark in reader.seen.remarks:
            _say(remark)
        for column in reader.seen.left_out:
            _say(f"the model does not see {column!r}, which would belong in the prompt")


def _check(data: DataConfig, reward: str, renderer: "PromptRenderer | None", as_json: bool) -> None:
    from pepo_rl.data.corpus import load_corpus

    corpus = load_corpus(data, reward=reward, renderer=renderer, seed=0)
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


def _reward(typed: dict[str, str], data: DataConfig) -> str:
    named = {key: text.strip("'\"") for key, text in typed.items() if text != "null"}
    reward, function = named.get("reward"), named.get("reward.function")
    if function and reward not in (None, "custom"):
        raise UserError(f"reward.function needs reward=custom, not reward={reward}")
    if reward is not None and not names_a_reward(reward):
        raise UserError(f"reward must be math, code or custom, not {reward!r}")
    if function and function.startswith("["):
        return with_settings(Config(), [f"reward.function={function}"], _REWARD_KEYS).reward.spec
    if function or reward:
        return str(function or reward)
    source, *others = settle(data, "train", "math")
    if not (others or source.reward or source.answer_column):
        reader = SourceReader(replace(source, reward="code"), "train", "code", None)
        with closing(iter(reader)) as entries:
            first = next(entries).problem
        if first.answer is None and has_tests(first.columns):
            _say("the rows have tests and no answer, so they were read as with reward=code")
            return "code"
    return "math"


def _renderer(model: ModelConfig, prefill: str | None) -> "PromptRenderer":
    from pepo_rl.data.prompts import PromptRenderer
    from pepo_rl.model.files import ModelFiles, locate_model

    folder = Path(model.path).expanduser()
    if not folder.is_dir():  # one that holds only a tokenizer will do
        folder = locate_model(model.path, weights=False)
    return PromptRenderer(ModelFiles(folder).tokenizer, model.thinking, prefill)


def _json(value: Any) -> str:
    """Readable where that is safe: JSON's own escapes keep controls and line separators inert."""
    text = json.dumps(value, ensure_ascii=False)
    plain = printable(text) == text and len(text.splitlines()) == 1
    return text if plain and (sys.stdout.encoding or "").lower() == "utf-8" else json.dumps(value)


def _say(line: str) -> None:
    print(f"pepo: {printable(line)}", file=sys.stderr)
