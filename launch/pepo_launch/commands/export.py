"""pepo export RUN OUT

Writes a run's policy to the new folder OUT, for transformers and vLLM. LoRA adapters are merged. RUN is:

  runs/mine                            its final model or, if it is unfinished, its newest checkpoint
  runs/mine/checkpoints/step-000100    that checkpoint
"""

from pathlib import Path

from pepo_rl.errors import UserError


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return 0
    if len(argv) != 2 or not all(argv) or any(word.startswith("-") for word in argv):
        raise UserError("export takes two folders: pepo export RUN OUT")
    source, out = (Path(word).expanduser() for word in argv)
    if not source.is_dir():
        raise UserError(f"there is no folder {source}")

    from pepo_launch.jobs.export import export  # loads torch

    print(f"Exported {export(source, out)} to {out}")
    return 0
