import importlib.util
import json
import os

import pytest

# Tiny models gain nothing from threads, and a busy machine makes them wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

REWARDS = """
def parity(response, problem):
    return float(sum(response.encode()) % 2)

def constant(response, problem):
    return 0.3

def rarely_even(response, problem):
    return parity(response, problem) if int(problem.answer) % 16 else 0.0

def too_large(response, problem):
    return 2.0

def broken(response, problem):
    raise KeyError("no such column")
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "vLLM is not installed; `make vllm` installs it"
        )


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    """A folder with a tiny Qwen3 in model/, 40 problems in sums.jsonl, and rewards.py."""
    from tests.tiny import save_tiny

    folder = tmp_path_factory.mktemp("workshop")
    save_tiny(folder / "model")
    rows = [{"question": f"What is {i} + {7 * i}?" + " Go." * (i % 5), "answer": 8 * i} for i in range(40)]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)
    return folder


@pytest.fixture(scope="session")
def tiny_run(workshop):
    """The words of a `pepo train` that takes a second. Later words replace earlier ones."""

    def words(folder, *extra):
        given = [
            f"model.path={workshop / 'model'}",
            "model.dtype=fp32",
            f"data.train={workshop / 'sums.jsonl'}",
            "data.eval=null",
            "data.system_prompt=null",
            "reward=custom",
            f"reward.function={workshop / 'rewards.py'}:parity",
            "reward.workers=1",
            f"advantage.cache_dir={workshop / 'cache'}",
            "cluster.mode=inline",
            "rollout.engine=transformers",
            "rollout.cpu_cache_gib=0.05",
            "rollout.prompts_per_step=4",
            "rollout.max_new_tokens=20",
            "rollout.temperature=0.9",
            "learner.lr=3e-3",
            "learner.eps=1e-4",  # so that AdamW does not turn rounding noise into whole steps
            "learner.warmup_updates=0",
            "learner.updates_per_step=1",
            "credit.window=5",
            "checkpoint.every=1",
            "run.steps=1",
            f"run.dir={folder}",
            *extra,
        ]
        return list({word.partition("=")[0]: word for word in given}.values())

    return words


@pytest.fixture
def train(tiny_run, tmp_path):
    """Trains in this process, and returns the run's folder."""
    from pepo_launch.cli import main
    from pepo_rl.runs.folder import RunFolder

    def run(*extra, name="run", status=0):
        assert main(["train", *tiny_run(tmp_path / name, *extra)]) == status
        return RunFolder(tmp_path / name)

    return run
