"""Every module, command and file that an image or a job template names is there."""

import ast
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pepo_launch.cli import main
from pepo_launch.settings.compose import load_config

ROOT = Path(__file__).parents[2]
TEMPLATES = [
    *ROOT.glob("docker/*.Dockerfile"),
    ROOT / "docker/compose.yaml",
    ROOT / "docker/repeat.sh",
    *ROOT.glob("launch/pepo_launch/*.sbatch"),
    *ROOT.glob("launch/pepo_launch/*.yaml"),
]


def named(pattern):
    found = sorted({match for path in TEMPLATES for match in re.findall(pattern, path.read_text())})
    assert found, pattern
    return found


@pytest.mark.parametrize("name", named(r"\bpepo_(?:rl|workers|launch)(?:[./]\w+)+"))
def test_a_module_exists(name):
    assert importlib.util.find_spec(name.removesuffix(".py").replace("/", "."))


@pytest.mark.parametrize("name", named(r'(?:-m|\{run\[@\]\}") (pepo_[\w.]+)'))
def test_a_module_that_is_run_imports_and_is_a_program(name):
    tree = ast.parse(Path(importlib.import_module(name).__file__).read_text())
    assert "__name__ == '__main__'" in [ast.unparse(n.test) for n in tree.body if isinstance(n, ast.If)]


@pytest.mark.vllm
@pytest.mark.parametrize("program", named(r"python3 -c '(.*?)'"))
def test_an_images_own_check_passes(program, tmp_path):
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("command", named(r'(?:(?:  |cpu |: |`)pepo |\["pepo", ")([a-z-]+)'))
def test_a_command_exists(command, capsys):
    assert main([command, "--help"]) == 0 and "pepo" in capsys.readouterr().out


@pytest.mark.parametrize("words", named(r'(?:pepo train|train\.sbatch| sh)(?: "\$@")?((?: [\w.]+=[^\s`]+)+)'))
def test_its_settings_are_known(words):
    load_config(shlex.split(words))


@pytest.mark.parametrize("path", named(r"(?:COPY|dockerfile:) ([\w./]+)"))
def test_a_file_of_the_build_exists(path):
    assert (ROOT / path).exists()
