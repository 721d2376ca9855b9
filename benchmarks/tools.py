"""The cost of an episode's process, and the wait for a slow tool: python -m benchmarks.tools"""

import os
import statistics
import tempfile
import time
from pathlib import Path

_EPISODES = 200


def add(a: int, b: int) -> int:
    time.sleep(float(os.environ["TOOL_SECONDS"]))
    return a + b


def _cost_of_an_episode() -> None:
    """One after another, so that nothing overlaps: a fork, three calls, and the end of the process."""
    # Imported here, as the tools' process imports this file.
    import psutil

    from pepo_rl.config.schema import Config, RolloutConfig
    from pepo_rl.rollout.world import World
    from pepo_rl.system.futures import in_background
    from pepo_rl.user_code.pool import Pool

    async def episode(world: World) -> tuple[float, int]:
        start = time.perf_counter()
        async with world.worker() as worker:
            for a in range(3):
                assert await world.call(worker, 0, "tool", "add", {"a": a, "b": 1}) == str(a + 1)
            computed = _computed(worker.pid)
        return time.perf_counter() - start, computed

    async def measure() -> None:
        [server] = psutil.Process().children()
        before = time.process_time() + _computed(server.pid) / 1e9
        played = [await episode(world) for _ in range(_EPISODES)]
        cpu = time.process_time() + (_computed(server.pid) + sum(own for _, own in played)) / 1e9 - before
        pool.close()
        mean = statistics.mean(seconds for seconds, _ in played)
        print(
            f"An episode of three calls: {1000 * mean:.1f} ms, and {1000 * cpu / _EPISODES:.1f} ms of CPU "
            "(the driver's, the server's, and the worker's until it is killed)"
        )

    os.environ["TOOL_SECONDS"] = "0"
    world = World(Config(rollout=RolloutConfig(tools=[f"{__file__}:add"])), None, pool := Pool())
    in_background(measure()).result()


def _computed(pid: int) -> int:
    """Nanoseconds on a core."""
    return time.clock_gettime_ns((~pid << 3) | 2)  # the id that clock_getcpuclockid(3) gives


def _waiting_for_a_slow_tool() -> None:
    from pepo_launch.cli import main as pepo
    from pepo_rl.runs.folder import RunFolder
    from tests.rollout.talker import call, save_talker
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
    _waiting_for_a_slow_tool()  # first, or transformers would take this folder's kernels.py for a package
    _cost_of_an_episode()
