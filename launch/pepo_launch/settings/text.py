"""A key that takes text gets the text that was typed, where YAML or Hydra would read something else."""

import re
from typing import Any

from pepo_launch.settings.overrides import parses, quoted
from pepo_rl.config.diff import DEFAULTS
from pepo_rl.config.keys import Role
from pepo_rl.config.schema import KEYS, keys_with
from pepo_rl.errors import UserError

TEXT_KEYS = frozenset(name for name, key in KEYS.items() if key.type in (str, str | None, list[str], Any))
PROSE_KEYS = keys_with(Role.PROSE)
PROMPT_KEYS = [key for key in PROSE_KEYS if key.startswith("data.")]

_NUMBER_OR_TRUTH = re.compile(
    r"""('(?:\\.|[^'])*'|"(?:\\.|[^"])*")"""
    r"|(?<![^\[,])\s*([-+]?(?:[\d_]*\.?[\d_]+\.?(?:e[-+]?\d+)?|inf|nan)|true|false)\s*(?![^,\]])",
    re.IGNORECASE,
)
# A line end, a tab and a carriage return are often meant, but not where they begin one of LaTeX's commands.
_MISREAD_ESCAPE = re.compile(
    r"\\([abefv0NLP_]|r[a-zA-Z]|text|(t(imes|heta|au|anh?|op?|frac|ilde|riangle|ag|herefore|binom|t)"
    r"|n(eq?|u|i|abla|ot|otin|eg|ewline|mid|leq?|geq?|oindent|orm))(?![a-zA-Z]))"
)


def word_as_typed(word: str, *, sweep: bool = False) -> str:
    """A command line's word, with quotes round whatever Hydra would turn into a number or a truth value."""
    key, equals, value = word.partition("=")
    key = key.lstrip("+")
    if not equals or key not in TEXT_KEYS:
        return word
    check_not_none(key, value)
    if key == "rollout.stop" and '"' in value:  # it is read as JSON
        check_escapes(key, value)
    if key in PROSE_KEYS or re.search(r"[({]", value):
        return word
    safe = _NUMBER_OR_TRUTH.sub(lambda found: found[1] or f"'{found[2]}'", value)
    if key == "rollout.stop" and value != value.strip() and not value.startswith("["):
        safe = quoted(value)
    return f"{key}={safe}" if safe != value and parses(key, safe, sweep) else word


def check_not_none(key: str, text: str) -> None:
    """Takes text that had no quotes."""
    of_a_source = key.startswith(("data.train.", "data.eval"))
    may_be_unset = of_a_source or DEFAULTS.get(key, "") in (None, [])
    means_off = text == "None" or (text.lower() == "none" and key in PROMPT_KEYS)
    means_off |= key == "log.wandb" and text.lower() in ("none", "false", "no", "off")
    if may_be_unset and means_off:
        raise UserError(f"{key} is {text}; write null to unset it, or '{text}' with its quotes for that text")


def check_escapes(key: str, source: str) -> None:
    """Takes text that was in double quotes, as it was typed."""
    if found := _MISREAD_ESCAPE.search(source.replace("\\\\", "  ")):
        raise UserError(
            f"{key}: between double quotes, {found[0][:2]} is a control character; "
            "use single quotes, or write the backslash twice"
        )
