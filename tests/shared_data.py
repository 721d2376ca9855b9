"""Public datasets that are not part of the project. Tests that need one skip where it is absent."""

import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("PEPO_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")


def shared_file(name):
    if not (FOLDER / name).is_file():
        pytest.skip(f"the dataset {name} is absent; PEPO_TEST_DATA names the folder that holds it")
    return FOLDER / name
