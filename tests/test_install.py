"""The package as a stranger installs it: into an empty environment, and used from another folder."""

import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[1]


def run(*command, cwd=None):
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds a clone of the last commit, its wheel, and an environment with only torch and uv."""
    folder = tmp_path_factory.mktemp("install")
    run("git", "clone", ROOT, folder / "clone")
    run("make", f"VENV={folder / 'venv'}", folder / "venv" / ".torch", cwd=ROOT)
    run(folder / "venv/bin/uv", "build", "--wheel", "--out-dir", folder, folder / "clone")
    return folder


def install(home, *words):
    return run(home / "venv/bin/uv", "pip", "install", "--python", home / "venv", *words, cwd=home)


def requirement(home, source, extras=""):
    url = next(home.glob("*.whl")).as_uri() if source == "wheel" else f"git+{(home / 'clone').as_uri()}"
    return f"pepo-rl{extras} @ {url}"


def test_the_wheel_holds_three_packages_with_all_their_files(home):
    names = set(zipfile.ZipFile(next(home.glob("*.whl"))).namelist())
    folders = {"pepo_rl/": "pepo_rl/", "workers/": "", "launch/": "", "configs/": "pepo_launch/configs/"}
    tracked = run("git", "ls-files", *folders, cwd=home / "clone").split()
    expected = {
        new + path.removeprefix(old)
        for path in tracked
        for old, new in folders.items()
        if path.startswith(old)
    }
    assert {name for name in names if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_vllm_extra_resolves(home, source):
    (home / "needs.txt").write_text(requirement(home, source, "[vllm]"))
    resolved = run(home / "venv/bin/uv", "pip", "compile", "--python", home / "venv", "needs.txt", cwd=home)
    assert "\nvllm==0.32.0" in resolved


@pytest.mark.parametrize(("source", "mode"), [("wheel", "ray"), ("git", "inline")])
def test_it_trains_from_another_folder(home, tiny_run, tmp_path, source, mode):
    install(home, "--reinstall-package", "pepo-rl", requirement(home, source))
    words = tiny_run("run", f"cluster.mode={mode}", "rollout.engine=auto", "run.steps=2", "data.eval=auto")
    assert "Engine: transformers" in run(home / "venv/bin/pepo", "train", *words, cwd=tmp_path)
    facts = json.loads((tmp_path / "run" / "run.json").read_text())
    commit = run("git", "rev-parse", "HEAD", cwd=home / "clone").strip()
    assert (facts["status"], facts["revision"]) == ("finished", commit if source == "git" else None)
    assert "<script" in (tmp_path / "run" / "report.html").read_text()
    assert "pepo" in run(home / "venv/bin/pepo", "report", "run", cwd=tmp_path)
