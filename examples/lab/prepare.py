"""`python prepare.py` writes the problems, the examples and a model with random weights in runs/lab."""

import json
import random
from pathlib import Path

import route
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

FOLDER = Path("runs/lab")
TEST_PROBLEMS, EXAMPLES = 512, 16_000
END = "<|end|>"
TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"


def write_rows(name, rows):
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_tokenizer(texts):
    """One token for each of the task's words, and one for each byte."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE)


def make_model(tokenizer):
    torch.manual_seed(0)
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=128,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=512,
            tie_word_embeddings=True,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
        )
    )


def main():
    if (FOLDER / "random/model.safetensors").exists():
        print(f"{FOLDER} is prepared already; remove it to start afresh")
        return
    chance, problems = random.Random(0), route.problems()
    chance.shuffle(problems)
    test, train = problems[:TEST_PROBLEMS], problems[TEST_PROBLEMS:]
    examples = [row | {"response": route.example(row, chance)} for row in chance.choices(train, k=EXAMPLES)]
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_rows("train.jsonl", train)
    write_rows("test.jsonl", [row | {"response": route.example(row, chance)} for row in test])
    write_rows("examples.jsonl", examples)
    tokenizer = make_tokenizer(row[text] for row in examples[:1000] for text in ("question", "response"))
    model = make_model(tokenizer)
    tokenizer.save_pretrained(FOLDER / "random")
    model.save_pretrained(FOLDER / "random")
    print(f"{FOLDER}: {model.num_parameters():,} parameters, and {len(tokenizer)} tokens in the vocabulary")


if __name__ == "__main__":
    main()
