import datasets
import pytest

from pepo_rl.data import store
from pepo_rl.data.problems import SourceReader
from pepo_rl.errors import UserError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SMALL_FILES", 0)
    monkeypatch.setattr(store, "_BLOCK", 1000)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def everything(corpus):
    prompts = [(p.problem, p.ids.tolist()) for p in (*corpus.train, *corpus.evals["holdout"])]
    return prompts, corpus.notes, corpus.counts, corpus.fingerprint, corpus.longest_prompt


def test_a_second_start_reads_no_row_and_gives_the_same(load, write, sums, monkeypatch):
    path = write("a.jsonl", [*sums(50), *sums(2), {"question": "Q", "answer": "", "tools": "x"}])
    load(path, renderer=None)  # as `pepo data check` does
    with monkeypatch.context() as patch:
        patch.setattr(SourceReader, "__iter__", lambda _: pytest.fail("it read the file"))
        cached = everything(load(path, eval="auto"))
    monkeypatch.setattr(store, "SMALL_FILES", 1 << 20)
    assert cached == everything(load(path, eval="auto"))


def test_another_file_or_setting_is_read_anew(load, write, sums):
    first = load(write("a.jsonl", sums(5))).fingerprint
    changes = [
        {"instruction": "Hm."},
        {"system_prompt": "S"},
        {"reward": "my.py:f"},
        {"answer_column": "question"},
    ]
    others = {load("a.jsonl", **change).fingerprint for change in changes}
    assert len({first, *others, load(write("a.jsonl", sums(5, 1))).fingerprint}) == 6


@pytest.mark.parametrize("kept", [0, 0.3, 0.9])
def test_a_damaged_cache_is_passed_over(load, write, sums, cache, caplog, kept):
    whole = everything(load(write("a.jsonl", sums(50)), eval="auto"))
    (file,) = cache.rglob("*.arrow")
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    assert everything(load("a.jsonl", eval="auto")) == whole and "damaged" in caplog.text


def test_a_cache_that_cannot_be_written_is_passed_over(load, write, sums, cache):
    cache.write_text("not a folder")
    assert len(load(write("a.jsonl", sums(5))).train) == 5


def test_a_bad_row_is_named_and_leaves_nothing_cached(load, write, sums, cache, caplog):
    with pytest.raises(UserError, match="row 51: the prompt"):
        load(write("a.jsonl", [*sums(50), {"question": "", "answer": 1}]))
    assert not list(cache.rglob("*.arrow")) and "damaged" not in caplog.text
