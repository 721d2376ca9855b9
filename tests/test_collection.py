"""Parallel workers each collect the tests, and refuse to run unless they agree on every id."""

import os
import subprocess
import sys

import pytest

from tests.jobs import ROOT


@pytest.mark.slow
@pytest.mark.long
def test_no_test_id_depends_on_the_time_or_on_chance():
    def collected(hash_seed):  # one after the other, so in different seconds
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "", "-p", "no:cacheprovider"]
        variables = os.environ | {"PYTHONHASHSEED": hash_seed}
        output = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=True)
        return [line for line in output.stdout.splitlines() if "::" in line]

    first = collected("1")
    assert len(first) > 1000 and collected("2") == first
