import atexit
import gc
import importlib.util
import os
import shutil
import tempfile
from functools import partial

import pytest

from pepo_rl.user_code.loading import forgetting
from tests.workshop import build_workshop, tiny_words

# Tiny models gain nothing from threads, and a busy machine makes them wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)  # each full collection walks all of torch and transformers
os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="pepo-tests-")
atexit.register(shutil.rmtree, os.environ["HF_DATASETS_CACHE"], ignore_errors=True)
LONGEST_FILES = {
    f"test_{name}.py" for name in ("ray", "faults", "trainer", "engines", "signals", "learner", "benchmarks")
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """A command has a process to itself, but tests share one. This spans their wider fixtures too."""
    with forgetting():
        return (yield)


def pytest_collection_modifyitems(items):
    """Files of whole runs go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "vLLM is not installed; `make vllm` installs it"
        )


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """DeepSpeed collects garbage a dozen times in a run, and would walk all that is imported each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    return build_workshop(tmp_path_factory.mktemp("workshop"))


@pytest.fixture(scope="session")
def tiny_run(workshop):
    """Gives the words of a `pepo train`, from its folder and any further words."""
    return partial(tiny_words, workshop)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Of another family and size than the workshop's model, with a larger head."""
    from tests.tiny import save_tiny

    folder = tmp_path_factory.mktemp("teacher")
    return save_tiny(folder, "llama", seed=1, tied=False, num_hidden_layers=3, vocab_size=288)


@pytest.fixture
def train(tiny_run, tmp_path):
    """Trains in this process, and returns the run's folder."""
    from pepo_launch.cli import main
    from pepo_rl.runs.folder import RunFolder

    def run(*extra, name="run", status=0):
        assert main(["train", *tiny_run(tmp_path / name, *extra)]) == status
        return RunFolder(tmp_path / name)

    return run
