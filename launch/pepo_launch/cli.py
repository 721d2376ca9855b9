"""The `pepo` command. A command's module is imported only when it runs, so that help is instant."""

import importlib
import os
import sys
from collections.abc import Callable

from pepo_rl.errors import Interrupted, RunError, Stopped, UserError
from pepo_rl.system.redaction import redacted
from pepo_rl.system.terminal import ignore_write_errors, open_closed_streams, printable, to_nowhere

UNFINISHED = os.EX_TEMPFAIL  # 75: the same command goes on
INTERRUPTED = 130
COMMANDS = {
    "train": "train a model; -m runs a sweep",
    "plan": "print batch arithmetic, placement, time, memory and disk; start nothing",
    "doctor": "check the install, with a tiny model",
    "fetch": "download a run's model and data, for nodes with no network",
    "eval": "score a model or a run on benchmarks",
    "report": "tabulate runs and sweeps",
    "analyze": "measure and draw where the credit goes",
    "export": "write a checkpoint as a Hugging Face model",
    "replay": "apply another credit rule to saved rollouts",
    "data": "check a dataset, or show it as it will be read",
    "grade": "score a file of responses with a reward",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: pepo COMMAND [--help] ...\n")
        print("\n".join(f"  {name:8}{meaning}" for name, meaning in COMMANDS.items()))
        print("\n`pepo train --help` lists every key, and `pepo train --help WORD` those that match.")
        return 0
    return exit_status(lambda: _run(argv[0], argv[1:]))


def _run(command: str, words: list[str]) -> int:
    if command not in COMMANDS:
        raise UserError(f"there is no command {command!r}; the commands are {', '.join(COMMANDS)}")
    return importlib.import_module(f"pepo_launch.commands.{command}").main(words)


def exit_status(program: Callable[[], int]) -> int:
    """Runs the program. An expected error or a stop becomes one message and an exit status."""
    open_closed_streams()
    with ignore_write_errors("stderr"):
        return _ending(program)


def _ending(program: Callable[[], int]) -> int:
    try:
        return program()
    except (UserError, RunError) as error:
        _say(error)
        return 2 if isinstance(error, UserError) else 1
    except Stopped as stop:
        _say(stop)
        return INTERRUPTED if isinstance(stop, Interrupted) else UNFINISHED
    except KeyboardInterrupt:
        _say("interrupted", opening="\n")
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as head, has seen enough
        to_nowhere(sys.stdout.fileno())
        return 141


def _say(ending: object, opening: str = "") -> None:
    print(f"{opening}pepo: {printable(redacted(str(ending)))}", file=sys.stderr)
