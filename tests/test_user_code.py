import sys

import pytest

from pepo_rl.errors import UserError
from pepo_rl.user_code.imports import own_imports
from pepo_rl.user_code.loading import forgetting, load_function, source_digest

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
    with forgetting():
        here = source_digest(f"{write(tmp_path / 'a', PROJECT)}/mine.py:score")
    assert source_digest(f"{write(tmp_path / 'b', PROJECT)}/mine.py:score") == here


@pytest.mark.parametrize("module", ["kit.deep", "kit.deep.late"])
def test_a_module_is_followed_from_its_top_package(tmp_path, monkeypatch, module):
    monkeypatch.chdir(write(tmp_path, PROJECT | {"kit/deep/__init__.py": "from .late import *"}))
    before = source_digest(f"{module}:score")
    write(tmp_path, {"kit/shared.py": "LIMIT = 2"})
    assert source_digest(f"{module}:score") != before


def test_the_libraries_beside_an_installed_package_are_not_its_own(tmp_path):
    root = write(tmp_path / "site-packages", PROJECT | {"kit/score.py": "import near, kit.shared"})
    assert own_imports(root / "kit/score.py", root) == [root / "kit/__init__.py", root / "kit/shared.py"]


@pytest.mark.parametrize(
    ("opening", "helper", "more"),
    [
        ("from kit.shared import X", "kit/shared.py", {"kit/__init__.py": ""}),
        ("from kit.shared import X", "kit/shared.py", {}),
        ("import near", "near.py", {"kit/__init__.py": ""}),
        ("import sys; sys.path.insert(0, __file__[:-8] + '/lib')\nimport near", "kit/lib/near.py", {}),
    ],
)
def test_a_helper_that_is_found_through_the_search_path_is_followed(tmp_path, opening, helper, more):
    project = write(tmp_path / "project", {"kit/mine.py": opening, helper: "X = 1"} | more)
    (tmp_path / "link").symlink_to(project)
    sys.path.append(str(tmp_path / "link"))
    before = source_digest(f"{project}/kit/mine.py:score")
    write(project, {helper: "X = 2"})
    assert source_digest(f"{project}/kit/mine.py:score") != before


def test_a_library_wins_over_a_neighbour_of_its_name(tmp_path):
    write(tmp_path, {"mine.py": "from yaml import safe_load as score", "yaml.py": "1 / 0"})
    assert load_function(f"{tmp_path}/mine.py:score", "key")("[1]") == [1]
    assert own_imports(tmp_path / "mine.py", tmp_path) == []


@pytest.mark.parametrize("second", ["mine.py:score", "mine:score", "other:score"])
@pytest.mark.parametrize(
    ("code", "helper"),
    [
        ("from near import score", "near.py"),
        ("def score():\n    import near\n    return near.score()", "near.py"),
        ("from loose.part import score", "loose/part.py"),
        (
            "import sys; sys.path.insert(0, __file__.rpartition('/')[0] + '/lib')\nfrom near import score",
            "lib/near.py",
        ),
    ],
)
def test_no_function_runs_the_helper_of_another_folder(tmp_path, monkeypatch, second, code, helper):
    for name in "ab":
        write(tmp_path / name, {"mine.py": code, helper: f"def score(): return '{name}'"})
    monkeypatch.chdir(write(tmp_path / "b", {"other.py": code}))
    with forgetting():
        assert load_function(f"{tmp_path}/a/mine.py:score", "key")() == "a"
        with pytest.raises(UserError, match=r"would load \S+/a/\S+ in place of \S+/b/"):
            load_function(second, "key")
            source_digest(second)
    assert load_function(second, "key")() == "b"
