"""`pepo data check` and `pepo data show`: a dataset as training would read it, with no engine."""

import argparse
import json
import os
import re
import sys
from contextlib import closing
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from pepo_rl.data.problems import SourceReader, has_tests
from pepo_rl.data.settings import DataConfig, Source
from pepo_rl.data.sources import check_sources, settle
from pepo_rl.errors import UserError
from pepo_rl.terminal import printable

if TYPE_CHECKING:
    from pepo_rl.data.prompts import PromptRenderer

_DATA_KEYS = [f"data.{field.name}" for field in fields(DataConfig) if field.name != "train"]
_KEYS = [*_DATA_KEYS, "reward", "reward.function", "model.path", "model.thinking"]
_NUMBERS = ("data.holdout", "data.max_prompt_tokens", "data.eval_limit")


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
    settings = dict(map(_setting, arguments.settings))
    given = {key.removeprefix("data."): value for key, value in settings.items() if key in _DATA_KEYS}
    data = replace(DataConfig(train=_sources(arguments.file, "FILE"), eval=None), **given)
    check_sources(data)
    reward = _reward(settings, data)
    if arguments.action == "show":
        _show(data, reward)
    else:
        _check(data, reward, _renderer(settings), arguments.json)
    return 0


def _show(data: DataConfig, reward: str) -> None:
    for source in settle(data, "train", reward):
        reader = SourceReader(source, "train", reward, data.system_prompt)
        for entry in reader:
            problem = entry.problem
            print(_json({"id": problem.id, "messages": problem.messages, "answer": problem.answer}))
            if doubt := reader.doubt(entry):
                _say(f"{entry.file}, row {entry.row}: {doubt}")
        for remark in reader.remarks:
            _say(remark)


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


def _setting(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals or key not in _KEYS:
        raise UserError(f"{word!r} is not key=value with one of the keys {', '.join(_KEYS)}")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return key, text[1:-1]
    if text == "null":
        return key, None
    if key == "model.thinking":
        if text.lower() not in ("true", "false"):
            raise UserError(f"model.thinking must be true, false or null, not {text!r}")
        return key, text.lower() == "true"
    if key in _NUMBERS and text.isdecimal():
        return key, int(text)
    return key, _sources(text, key) if key == "data.eval" else text


def _sources(text: str, key: str) -> Any:
    if text[:1] + text[-1:] not in ("[]", "{}") or os.path.exists(text):
        return text
    import yaml

    try:  # Hydra's lists and dicts are YAML, but for the space after a key
        names = "|".join(field.name for field in fields(Source))
        return yaml.safe_load(re.sub(rf"([{{,]\s*(?:{names})):", r"\1: ", text))
    except yaml.YAMLError:
        raise UserError(f"{key} must be a list such as [a.jsonl,{{path:b.csv,name:b}}]: {text!r}") from None


def _reward(settings: dict[str, Any], data: DataConfig) -> str:
    reward, function = settings.get("reward"), settings.get("reward.function")
    if function and reward not in (None, "custom"):
        raise UserError(f"reward.function needs reward=custom, not reward={reward}")
    if reward not in (None, "math", "code", "custom") and ":" not in reward:
        raise UserError(f"reward must be math, code or custom, not {reward!r}")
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


def _renderer(settings: dict[str, Any]) -> "PromptRenderer | None":
    if not (path := settings.get("model.path")):
        return None
    if path.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(path)):
        raise UserError(f"model.path: there is no folder {path}")
    from transformers import AutoTokenizer

    from pepo_rl.data.prompts import PromptRenderer

    try:
        tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(path))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"model.path: the tokenizer of {path} did not load: {cause}") from None
    return PromptRenderer(tokenizer, settings.get("model.thinking"))


def _json(value: Any) -> str:
    """Readable where that is safe: JSON's own escapes keep controls and line separators inert."""
    text = json.dumps(value, ensure_ascii=False)
    plain = printable(text) == text and len(text.splitlines()) == 1
    return text if plain and (sys.stdout.encoding or "").lower() == "utf-8" else json.dumps(value)


def _say(line: str) -> None:
    print(f"pepo: {printable(line)}", file=sys.stderr)
