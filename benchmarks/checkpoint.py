"""How long a checkpoint holds up a learner, and how long its files then take to reach the disk."""

import shutil
import time
from pathlib import Path

from benchmarks.memory import micro_batch
from benchmarks.work import MODEL
from pepo_launch.settings.compose import load_config
from pepo_rl.model.files import locate_model
from pepo_workers.learner.learner import Learner
from pepo_workers.specs import LearnerSpec


def checkpoint_seconds(device: str, scratch: Path) -> dict[str, list[float]]:
    config, folder = load_config(["model.dtype=fp32"]), scratch / "checkpoint"
    learner = Learner(LearnerSpec(config, str(locate_model(MODEL)), device, 0, 1, str(scratch / "store")))
    pauses, totals = [], []
    for _ in range(4):
        learner.accumulate([micro_batch(1, 8)])
        learner.apply(1)
        folder.mkdir()
        began = time.perf_counter()
        learner.save(folder)
        pauses.append(time.perf_counter() - began)
        while learner.saved() is None:
            time.sleep(0.01)
        totals.append(time.perf_counter() - began)
        shutil.rmtree(folder)
    return {"pause_seconds": pauses, "written_seconds": totals}
