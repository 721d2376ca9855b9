"""Tells a tool's objection to the model's arguments from a fault of its own."""

import dis
import json
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pepo_rl.sandbox.sandbox import Failed
from pepo_rl.user_code.imports import is_installed

_STANDARD_LIBRARY = ("<frozen", sysconfig.get_path("stdlib"))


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
