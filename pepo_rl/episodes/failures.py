"""Tells a tool's objection to the model's arguments from a fault of its own, and words both."""

import dis
import json
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pepo_rl.records import Status
from pepo_rl.rewards.sandbox import Failed
from pepo_rl.system.redaction import redacted
from pepo_rl.user_code.imports import is_installed

Kind = Literal["objection", "error", "timeout"]

_HERE = str(Path(__file__).parent)
_STANDARD_LIBRARY = ("<frozen", sysconfig.get_path("stdlib"))


class CallFailed(Exception):
    """Its text is for the model, and `detail` for the user."""

    def __init__(self, cause: str, kind: Kind = "error", detail: str = "", place: str = "") -> None:
        super().__init__(cause)
        self.kind, self.detail, self.place = kind, detail or cause, place
        self.status: Status = "timeout" if kind == "timeout" else "error"


def is_objection(error: BaseException, arguments: Mapping[str, Any]) -> bool:
    """Whether other arguments might have worked."""
    values, last = list(arguments.values()), error.__traceback__
    assert last
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    if (code.co_filename, code.co_name) == ("<string>", "<module>"):  # eval() of the model's text
        return True
    is_users = not (code.co_filename.startswith(_STANDARD_LIBRARY) or is_installed(Path(code.co_filename)))
    on_purpose = is_users and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    match error:
        case json.JSONDecodeError():  # else it is a server's reply
            return error.doc in values
        case ValueError() | SyntaxError() | Failed():
            return True
        case TypeError() | LookupError() | ArithmeticError() | AssertionError() if on_purpose:
            return True
        case KeyError():
            return any(key in values for key in error.args)
        case IndexError():
            return any(type(value) is int for value in values)
        case ZeroDivisionError():
            return 0 in values
        case FileNotFoundError():
            return any(isinstance(own, str) and own and str(error.filename).endswith(own) for own in values)
    return False


def describe(error: BaseException) -> tuple[str, str, str]:
    """Its cause, its traceback, and the place that raised it."""
    frames = [own for own in traceback.extract_tb(error.__traceback__) if not own.filename.startswith(_HERE)]
    place = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    cause = redacted(str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}")
    trace = redacted("".join(traceback.format_list(frames[-20:])))
    return cut(cause, 300), f"Traceback (most recent call last):\n{trace}{cut(cause, 2000)}", place


def cut(text: str, most: int) -> str:
    text = text if len(text) <= most else f"{text[:most]}\n[cut after {most:,} characters]"
    return text.encode(errors="replace").decode()
