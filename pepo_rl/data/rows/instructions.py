"""What is added to a problem so that the model answers in the form its reward reads."""

import re
from collections.abc import Mapping
from typing import Any

from pepo_rl.cells import parsed
from pepo_rl.data.rows.columns import Messages
from pepo_rl.data.rows.tool_history import has_calls
from pepo_rl.errors import UserError
from pepo_rl.rewards.code.suites import Cases, assertions, preview

MATH = "Reason step by step, and put your final answer in \\boxed{}."
CHOICE = "Reason step by step, and put the letter of your choice in \\boxed{}."
_FENCED = "Give the whole program in one ```python code block, at the end of your answer."
_STDIN = "Write a Python program that reads its input from stdin and writes its answer to stdout."

# Only forms that the math reward reads: a prompt that asks for another still needs the box.
_ASKS_FOR_A_FORM = re.compile(
    r"""(?i:answer|result)[^.\n]{0,60}\\boxed|\\boxed\W*(\w+\W+){0,5}(?i:answer)"""
    r"""|(["'`]|\b(form|format|with|after)\W+)(Final )?Answer:"""
    r"""|(?i:answer)[^.\n]{0,60}(####|<answer>)"""
)
_CHAT_MARKER = re.compile(r"\s*(?:<s>|<bos>)?\s*(<\|\w+\|>|<｜[^｜]+｜>|\[INST\]|<start_of_turn>)")


def worded(
    messages: Messages,
    columns: Mapping[str, Any],
    reward: str,
    instruction: str | None,
    system_prompt: str | None,
    lettered: bool = False,
) -> Messages:
    if marker := chat_marker(messages):
        if instruction or system_prompt:
            raise UserError(
                f"the prompt already holds a chat template's {marker}, so no instruction or system prompt "
                'can be added; give the plain question, or set data.instruction=""'
            )
        return messages
    if system_prompt is not None:
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        messages = system + [message for message in messages if message["role"] != "system"]
    # A tool's result stays as the tool gave it.
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    asks = users[-1] if users and has_calls(messages) else len(messages) - 1
    text = messages[asks]["content"]
    if reward == "code":
        text, default = _code_task(text, columns)
    else:
        default = (
            (CHOICE if lettered else MATH) if reward == "math" and not _asks_for_a_form(messages) else ""
        )
    if instruction := default if instruction is None else instruction:
        text = f"{text.rstrip()}\n\n{instruction}"
    return [*messages[:asks], messages[asks] | {"content": text}, *messages[asks + 1 :]]


def chat_marker(messages: Messages) -> str | None:
    """The control token that opens a prompt which was saved with its chat template applied."""
    marker = _CHAT_MARKER.match(messages[0]["content"]) if len(messages) == 1 else None
    return marker[1] if marker else None


def _asks_for_a_form(messages: Messages) -> bool:
    text = "\n".join([message["content"] for message in messages])
    # The pattern is slow, and nearly every problem lacks both words.
    return ("nswer" in text or "boxed" in text) and bool(_ASKS_FOR_A_FORM.search(text))


def _code_task(text: str, columns: Mapping[str, Any]) -> tuple[str, str]:
    """The problem with how its tests will call it, which no instruction replaces, and the default."""
    if starter := str(columns.get("starter_code") or "").rstrip():
        if starter not in text:
            text = f"{text.rstrip()}\n\nStart from this code:\n```python\n{starter}\n```"
        return text, _FENCED
    if declarations := _declarations(parsed(columns.get("test_info"))):
        return f"{text.rstrip()}\n\nThe tests use:\n```python\n{declarations}\n```", _FENCED
    if name := columns.get("entry_point"):
        if re.search(rf"^def {re.escape(str(name))}\(", text, re.MULTILINE) and "```" not in text:
            return text, f"Complete the Python function above. {_FENCED}"
        return f"{text.rstrip()}\n\nThe tests call `{name}`.", _FENCED
    try:
        suite = preview(columns)
    except ValueError:  # the problem is counted, and left out
        return text, _FENCED
    if isinstance(suite, Cases):
        called = f"The tests call `{suite.function}`." if suite.function else _STDIN
        return f"{text.rstrip()}\n\n{called}", _FENCED
    if examples := assertions(columns):  # MBPP names its function nowhere else
        return (
            f"{text.rstrip()}\n\nIt must pass this test, among others:\n```python\n{examples[0]}\n```",
            _FENCED,
        )
    return text, _FENCED


def _declarations(test_info: Any) -> str:
    entries = test_info if isinstance(test_info, list) else [test_info]
    found = (entry.get("function_declaration") for entry in entries if isinstance(entry, dict))
    return "\n".join(dict.fromkeys(str(declaration) for declaration in found if declaration))
