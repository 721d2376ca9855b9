import json

import pytest
from huggingface_hub import constants

from pepo_rl.config.data import DataConfig
from pepo_rl.data.corpus import load_corpus
from pepo_rl.data.prompts import PromptRenderer
from tests.tiny import tiny_tokenizer


@pytest.fixture(autouse=True)
def in_an_empty_folder_with_no_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def renderer():
    return PromptRenderer(tiny_tokenizer(), None)


@pytest.fixture
def write(tmp_path):
    """Saves bytes, text, or rows as JSONL or Parquet, and returns the name."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and name.endswith(".parquet"):
            import pyarrow as pa
            import pyarrow.parquet as pq

            pq.write_table(pa.Table.from_pylist(content), path)
            return name
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def sums():
    def sums(count, start=0):
        return [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(start, start + count)]

    return sums


@pytest.fixture
def load(renderer):
    def load(train, *, reward="math", seed=0, renderer=renderer, **settings):
        data = DataConfig(train=train, **{"eval": None} | settings)
        return load_corpus(data, reward=reward, renderer=renderer, seed=seed)

    return load
