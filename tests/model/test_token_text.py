import random
from dataclasses import asdict

import numpy as np
import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from pepo_rl.config.schema import Config, ModelConfig
from pepo_rl.errors import UserError
from pepo_rl.model.token_text import token_texts
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.tokenizer import run_tokenizer

TEXT = "So √2 ≈ 1.41,\n\tnaïve 数学 😀\u00ad done"


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["So done ∑ ∏ 😁 😂"], trainer)  # merges that end inside a character
    tokenizer.add_special_tokens(["<|é nd|>"])
    return tokenizer


def byte_fallback():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "S", "o", "▁S", "▁So"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "S"), ("▁S", "o")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<|é nd|>"])
    return tokenizer


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_the_texts_of_the_tokens_join_to_what_was_encoded(make):
    tokenizer, text = make(), f" {TEXT}<|é nd|>"
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    texts = token_texts(tokenizer, ids)
    assert len(texts) == len(ids)
    assert "".join(texts) == text
    assert token_texts(tokenizer, tokenizer.encode("数").ids) == ["", "", "数"]
    assert token_texts(tokenizer, []) == []


def test_any_bytes_read_as_the_tokenizer_decodes_them():
    tokenizer = byte_level()
    ids = random.Random(0).choices(range(tokenizer.get_vocab_size(with_added_tokens=False)), k=20_000)
    assert "".join(token_texts(tokenizer, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_a_broken_character_and_an_unknown_id_keep_to_their_own_tokens(make):
    tokenizer = make()
    lead, letter = tokenizer.encode("数").ids[0], tokenizer.token_to_id("o")
    assert token_texts(tokenizer, [lead, letter, 9999, -1, lead]) == ["�", "o", "<id 9999>", "<id -1>", "�"]


def test_a_run_finds_the_nearest_tokenizer(tmp_path, monkeypatch):
    run = RunFolder(tmp_path / "run")
    run.path.mkdir()
    run.config_file.write_text(yaml.safe_dump(asdict(Config(model=ModelConfig(path="some/model")))))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(UserError, match="its model is not on this machine"):
        run_tokenizer(run)

    cached = tmp_path / "hub" / "models--some--model"
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text("abc")
    for place in [
        cached / "snapshots" / "abc",
        tmp_path / "some" / "model",
        run.model,
        run.path / "tokenizer",
    ]:
        place.mkdir(parents=True)
        Tokenizer(models.BPE({str(place): 0}, [])).save(str(place / "tokenizer.json"))
        assert run_tokenizer(run).id_to_token(0) == str(place)

    (run.path / "tokenizer" / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="cannot be read as a tokenizer"):
        run_tokenizer(run)
