"""Whether memory, open files and step time stay flat: python -m benchmarks.soak [key=value ...]"""

import json
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from tests.jobs import Job
from tests.workshop import build_workshop, tiny_words

STEPS = 300
EARLY, LATE = range(40, 100), range(235, 295)
GROWTH = {"mib": 1.05, "open_files": 1.02, "threads": 1.02, "step_seconds": 1.25}  # what counts as flat


def usage(driver: psutil.Process) -> dict[str, float]:
    """Of all the job's processes. Shared pages are counted once."""
    totals: dict[str, float] = defaultdict(float)
    for process in [driver, *driver.children(recursive=True)]:
        with suppress(psutil.Error):
            totals["mib"] += process.memory_full_info().uss / 2**20
            totals["open_files"] += process.num_fds()
            totals["threads"] += process.num_threads()
    return totals


def main(*extra: str) -> int:
    samples: dict[str, list[tuple[int, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        settings = [
            "cluster.mode=ray",
            "cluster.share_devices=false",
            f"run.steps={STEPS}",
            "learner.lr=1e-5",
        ]
        settings += ["checkpoint.every=10", "data.eval=auto", "eval.every=20", "log.tensorboard=true", *extra]
        settings = ["rollout.group_size=4", "rollout.max_new_tokens=10", *settings]
        job = Job(tiny_words(build_workshop(Path(scratch)), Path(scratch, "run"), *settings), Path(scratch))

        def sample() -> bool:
            step = len(job.folder.metrics())
            for name, value in usage(job.driver).items():
                samples[name].append((step, value))
            return False

        assert job.watch(until=sample) == 0, job.output
        samples["step_seconds"] = [(line["step"], line["step_seconds"]) for line in job.folder.metrics()]
    grown = []
    for name, limit in GROWTH.items():
        early, late = (median(v for step, v in samples[name] if step in steps) for steps in (EARLY, LATE))
        print(json.dumps({"measure": name, "early": round(early, 3), "late": round(late, 3)}))
        grown += [name] if late > limit * early else []
    print(f"Grew: {', '.join(grown)}" if grown else "Flat")
    return bool(grown)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
