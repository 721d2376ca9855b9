"""How long 64 episodes of three turns wait for a tool that takes a second: python -m benchmarks.tools"""

import os
import tempfile
import time
from pathlib import Path


def add(a: int, b: int) -> int:
    time.sleep(float(os.environ["TOOL_SECONDS"]))
    return a + b


def main() -> None:
    # Imported here, as the tools' process imports this file.
    from pepo_launch.cli import main as pepo
    from pepo_rl.runs.folder import RunFolder
    from tests.episodes.talker import call, save_talker
    from tests.workshop import build_workshop, tiny_words

    with tempfile.TemporaryDirectory() as scratch:
        workshop = build_workshop(Path(scratch))
        model = save_talker(workshop / "talker", [call("add", a=a, b=1) for a in range(20_000)])
        words = [f"model.path={model}", f"rollout.tools=[{__file__}:add]", "rollout.max_turns=3"]
        words += ['rollout.stop=["</tool_call>"]', "rollout.prompts_per_step=8", "rollout.max_new_tokens=64"]
        for seconds in "01":
            os.environ["TOOL_SECONDS"] = seconds
            run = RunFolder(workshop / f"run-{seconds}")
            assert pepo(["train", *tiny_words(workshop, run.path, *words)]) == 0
            [line] = run.metrics()
            print(
                f"A tool of {seconds} s: {line['tool_calls']} calls, {line['turns']:.2f} turns an episode, "
                f"{line['rollout_seconds']:.1f} s of generation"
            )


if __name__ == "__main__":
    main()
