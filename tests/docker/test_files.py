import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]

# Runs the container's command in an empty folder.
DOCKER = """#!/bin/sh
echo "$@" | head -1 >> "$STAGE/calls"
[ "$1" = build ] && exit "${BUILD_STATUS:-0}"
while [ "$1" != sh ]; do shift; done
cd "$(mktemp -d -p "$STAGE")" && exec "$@"
"""
PEPO = """#!/bin/sh
printf '%s\\n' "$@" > "$STAGE/words"
mkdir -p runs/repeat/model
echo "{\\"step\\": 1, \\"updates\\": ${UPDATES:-1}}" > runs/repeat/metrics.jsonl
[ -n "$NO_MODEL" ] || echo "weights ${NOISE:+$$}" > runs/repeat/model/model.safetensors
echo "process $$ trained"
exit "${TRAIN_STATUS:-0}"
"""


@pytest.mark.parametrize("image", ["cpu", "cuda"])
def test_a_lock_has_hashes_no_address_and_all_that_the_project_needs(image):
    text = (ROOT / "docker" / f"{image}.lock").read_text()
    entries = [line.split() for line in text.replace("\\\n", "").splitlines() if not line.startswith("#")]
    assert all(rest and all(word.startswith("--hash=sha256:") for word in rest) for _, *rest in entries)
    assert "://" not in text
    locked = dict(pin.split("==") for pin, *_ in entries)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dockerfile = (ROOT / "docker" / f"{image}.Dockerfile").read_text()
    if image == "cuda":
        assert project["optional-dependencies"]["vllm"] == [
            "vllm==" + re.search(r"openai:v(\S+)", dockerfile)[1]
        ]
    for needed in map(Requirement, project["dependencies"]):
        if needed.name != "torch":
            assert locked.get(canonicalize_name(needed.name), "0") in needed.specifier, "run docker/lock.sh"
            assert canonicalize_name(needed.name) in locked, "run docker/lock.sh"
        elif image == "cpu":
            assert re.search(r"torch==(\S+)", dockerfile)[1] in needed.specifier


@pytest.fixture
def repeat(tmp_path):
    for name, script in (("docker", DOCKER), ("pepo", PEPO)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)

    def run(*words, **variables):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STAGE": str(tmp_path), **variables}
        command = [ROOT / "docker" / "repeat.sh", *words]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_the_script_builds_once_trains_twice_and_passes_words_on_as_text(repeat, tmp_path):
    done = repeat("cuda", "data.instruction=$(touch x) 'a' b")
    assert done.returncode == 0 and "identical" in done.stdout
    build, first, second = (tmp_path / "calls").read_text().splitlines()
    assert "--tag pepo-rl:cuda" in build and first == second and "--gpus all" in first
    words = (tmp_path / "words").read_text().splitlines()
    assert {"data.instruction=$(touch x) 'a' b", "run.deterministic=true"} < set(words)


@pytest.mark.parametrize(
    "fault",
    [{"NOISE": "1"}, {"UPDATES": "0"}, {"TRAIN_STATUS": "1"}, {"BUILD_STATUS": "1"}, {"NO_MODEL": "1"}],
)
def test_the_script_fails_unless_two_trained_models_are_equal(repeat, fault):
    done = repeat("cpu", **fault)
    assert done.returncode == 1 and "identical" not in done.stdout
