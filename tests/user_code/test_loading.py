import multiprocessing
import os
import py_compile
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from pepo_rl.errors import UserError
from pepo_rl.user_code.imports import own_imports
from pepo_rl.user_code.loading import fixed_digests, forgetting, load_function, source_digest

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


@pytest.mark.parametrize("place", ["mine.py", "mine"])
@pytest.mark.parametrize("edited", ["mine.py", "near.py", "late.py", "lib/far.py"])
def test_an_edit_that_keeps_size_and_time_runs_no_old_bytecode(tmp_path, monkeypatch, place, edited):
    mine = "import sys; sys.path.append(__file__[:-7] + 'lib')\nimport near, far\nN = 1\n"
    mine += "def score():\n    import late\n    return N + near.N + far.N + late.N"
    files = {"mine.py": mine} | dict.fromkeys(["near.py", "late.py", "lib/far.py"], "N = 1")
    monkeypatch.chdir(write(tmp_path, files))
    py_compile.compile(edited, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = os.stat(edited)
    write(tmp_path, {edited: files[edited].replace("N = 1", "N = 2")})
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_function(f"{place}:score", "key")() == 5


def test_an_edit_during_a_job_changes_neither_a_late_import_nor_the_digest(tmp_path):
    files = {"mine.py": "def score():\n    import late\n    return late.N", "late.py": "N = 1"}
    spec = f"{write(tmp_path, files)}/mine.py:score"
    with fixed_digests():
        score, before = load_function(spec, "key"), source_digest(spec)
        write(tmp_path, {"late.py": "N = 20"})
        assert (score(), source_digest(spec)) == (1, before)
    assert source_digest(spec) != before


PACKAGE = {
    "outer/__init__.py": "raise ImportError('it needs a whole trainer')",
    "outer/kit/__init__.py": "BASE = 100",
    "outer/kit/shared.py": "SEEN = [1]",
    "outer/kit/deep/math.v2.py": "from .. import BASE\nfrom ..shared import SEEN\nfrom .near import N\n"
    "def score(): return BASE + N + sum(SEEN)",
    "outer/kit/deep/near.py": "N = 10",
}


def test_a_file_may_import_relatively_and_a_child_can_import_it(tmp_path):
    score = load_function(f"{write(tmp_path, PACKAGE)}/outer/kit/deep/math.v2.py:score", "key")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert score() == child.submit(score).result() == 111


@pytest.mark.parametrize("place", ["kit/mine.py", "kit.mine"])
def test_an_edit_of_its_package_changes_only_the_end_of_a_digest(tmp_path, monkeypatch, place):
    monkeypatch.chdir(write(tmp_path, {"kit/__init__.py": "N = 1", "kit/mine.py": "from . import N"}))
    before = source_digest(f"{place}:score")
    write(tmp_path, {"kit/__init__.py": "N = 2"})
    after = source_digest(f"{place}:score")
    assert after != before and after.partition("~")[0] == before.partition("~")[0]


@pytest.mark.parametrize("opening", ["import state", "from . import state"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_file_has_one_state_under_any_name(tmp_path, opening, order):
    state = "HITS = []\ndef search(): HITS.append(1)"
    write(tmp_path, {"state.py": state, "mine.py": f"{opening}\ndef read(): return state.HITS"})
    specs = [f"{tmp_path}/state.py:search", f"{tmp_path}/mine.py:read"]
    search, read = [load_function(spec, "key") for spec in specs[::order]][::order]
    search()
    assert read() == [1]


@pytest.mark.long
def test_an_environment_that_was_edited_is_refused_after_a_learner_is_lost(
    train, tmp_path, monkeypatch, capsys
):
    from pepo_workers.cluster.workers import LearnerLost

    source = "class Game:\n    def __init__(self, problem): ...\n    def step(self, text): return None\n"

    def edit_and_lose_a_learner(*_):
        write(tmp_path, {"game.py": source.replace("None", "'Again'")})
        raise LearnerLost("a learner died")

    monkeypatch.setattr("pepo_rl.trainer.Trainer.train", edit_and_lose_a_learner)
    train(f"rollout.environment={write(tmp_path, {'game.py': source})}/game.py:Game", status=1)
    assert "the environment was edited while in use" in capsys.readouterr().err
