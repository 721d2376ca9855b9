import sys

import pytest

from pepo_rl.own_imports import own_imports
from pepo_rl.user_code import source_digest

PROJECT = {
    "mine.py": "import json, near\nfrom pepo_rl import Problem\ndef score():\n    from kit.deep import late",
    "near.py": "import loose.part",
    "loose/part.py": "def again():\n    import near, broken",
    "broken.py": "def (",
    "kit/__init__.py": "",
    "kit/deep/__init__.py": "",
    "kit/deep/late.py": "from ..shared import *\nfrom . import sibling",
    "kit/deep/sibling.py": "",
    "kit/shared.py": "",
}
UNUSED = {"json.py": "", "pepo_rl/__init__.py": "", "other.py": "", "kit/other.py": "", "sibling.py": ""}


@pytest.fixture(autouse=True)
def _forget_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("near", "loose", "kit")]:
        del sys.modules[name]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("name", PROJECT | UNUSED)
def test_a_digest_follows_exactly_the_files_that_are_imported(tmp_path, name):
    spec = f"{write(tmp_path, PROJECT | UNUSED)}/mine.py:score"
    before = source_digest(spec)
    write(tmp_path, {name: (tmp_path / name).read_text() + "\nLIMIT = 2"})
    assert (source_digest(spec) != before) == (name in PROJECT)


def test_a_digest_does_not_depend_on_where_the_project_lies(tmp_path):
    here, there = (source_digest(f"{write(tmp_path / n, PROJECT)}/mine.py:score") for n in ("a", "b"))
    assert here == there


@pytest.mark.parametrize("module", ["kit.deep", "kit.deep.late"])
def test_a_module_is_followed_from_its_top_package(tmp_path, monkeypatch, module):
    monkeypatch.chdir(write(tmp_path, PROJECT | {"kit/deep/__init__.py": "from .late import *"}))
    before = source_digest(f"{module}:score")
    write(tmp_path, {"kit/shared.py": "LIMIT = 2"})
    assert source_digest(f"{module}:score") != before


def test_the_libraries_beside_an_installed_package_are_not_its_own(tmp_path):
    root = write(tmp_path / "site-packages", PROJECT | {"kit/score.py": "import near, kit.shared"})
    assert own_imports(root / "kit/score.py", root) == [root / "kit/__init__.py", root / "kit/shared.py"]
