import pytest

# A step of the tiny run has 32 responses, so these wait in step 3, for as long as the file `hold` is there.
FUNCTIONS = """
import itertools, os, pathlib, time

HERE, calls = pathlib.Path({folder!r}), itertools.count()

def hold():
    if next(calls) >= 70 and (HERE / "hold").exists():
        (HERE / "held").touch()
        while (HERE / "hold").exists():
            time.sleep(0.2)

def reward(response, problem):
    hold()
    return float(sum(response.encode()) % 2)

def rule(rollout, advantage):
    hold()
    return advantage * rollout.entropies
"""


class Gate:
    """Keeps a run in the middle of a step, so that a test need not race it."""

    def __init__(self, folder):
        self._folder, self.file = folder, folder / "functions.py"
        self.file.write_text(FUNCTIONS.format(folder=str(folder)))
        (folder / "hold").touch()
        common = ["run.steps=4", "checkpoint.every=0", "checkpoint.final=true"]
        self.in_grading = [*common, f"reward.function={self.file}:reward", "reward.timeout=600"]
        self.in_credit = [*common, "credit=custom", f"credit.function={self.file}:rule"]

    def reached(self):
        return (self._folder / "held").exists()

    def open(self):
        (self._folder / "hold").unlink()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)
