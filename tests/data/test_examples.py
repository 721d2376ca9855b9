"""From supervised rows to the tokens that are trained on."""

import json
import re

import pytest
from tokenizers import AddedToken

from pepo_rl.config.data import DataConfig
from pepo_rl.data.corpus import load_corpus
from pepo_rl.data.examples import ExampleRenderer
from pepo_rl.data.problems import Reading
from pepo_rl.errors import UserError
from pepo_rl.records import NO_REWARD
from tests.rollout.test_chat import TEMPLATES
from tests.tiny import END, EOS, tiny_tokenizer

READING = Reading("math", needs_reward=False, examples=True)
ADD = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}},
}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def tiny(template="", stops=(EOS, END), thinking=None, limit=4000):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if template == "" else template
    return ExampleRenderer(tokenizer, thinking, (), stops, limit)


def trls(name, *stops, thinking=None):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    special = re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<\w+_of_turn>", tokenizer.chat_template)
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return ExampleRenderer(tokenizer, thinking, (), tokenizer.convert_tokens_to_ids(list(stops)), 10_000)


@pytest.fixture
def load(tmp_path):
    def corpus(rows, renderer=None, **settings):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = DataConfig(train=str(path), **{"eval": None} | settings)
        return load_corpus(data, reward=READING, renderer=renderer or tiny(), seed=0)

    return corpus


def marked(corpus, place=0):
    """Each sequence, with «» round the trained tokens."""
    decode, texts = corpus.train.renderer.tokenizer.decode, []
    for own in corpus.train[place].demonstrations:
        pieces = (
            f"«{decode([i])}»" if on else decode([i]) for i, on in zip(own.ids, own.trained, strict=True)
        )
        texts.append(decode(own.prompt_ids).removeprefix("<|bos|>") + "".join(pieces).replace("»«", ""))
    return texts


ONE = ["u:Q<|end|>a:«A<|end|>»"]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": chat("Q", "A")}, {}, ONE),
        ({"messages": json.dumps(chat("Q", "A"))}, {}, ONE),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, {}, ONE),
        ({"messages": chat("Q", "A", "Thanks")}, {}, ONE),
        ({"messages": chat("Q", "A<|end|>")}, {}, ONE),
        ({"dialogue": chat("Q", "A")}, {"prompt_column": "dialogue"}, ONE),
        ({"prompt": "Q", "completion": "A"}, {}, ONE),
        ({"messages": chat("Q"), "completion": "A"}, {}, ONE),
        ({"prompt": chat("Q"), "completion": chat("Q", "A")[1:]}, {}, ONE),
        ({"question": "Q", "answer": "A"}, {"response_column": "answer"}, ONE),
        ({"question": "Q", "worked": "A", "response": "B", "answer": 3}, {"response_column": "worked"}, ONE),
        ({"messages": chat("Q", "A"), "label": {"topic": 1, "level": 2}}, {}, ONE),
        ({"prompt": "Q", "chosen": chat("Q", "A")}, {"response_column": "chosen"}, ONE),
        (
            {"system": "S", "history": [["P", "O"]], "instruction": "Q", "output": "A"},
            {},
            ["s:S<|end|>u:P<|end|>a:O<|end|>u:Q<|end|>a:«A<|end|>»"],
        ),
        ({"question": "Q", "response": 12}, {}, ["u:Q<|end|>a:«12<|end|>»"]),
        ({"instruction": "Q", "input": "x", "output": "A"}, {}, ["u:Q\n\nx<|end|>a:«A<|end|>»"]),
        ({"prompt": "Q", "completion": "A"}, {"instruction": "Go."}, ["u:Q\n\nGo.<|end|>a:«A<|end|>»"]),
        ({"prompt": "Q", "messages": chat("Q", "A", system="S")}, {}, ["s:S<|end|>u:Q<|end|>a:«A<|end|>»"]),
        ({"messages": chat("Q", "A", "R", "B")}, {}, ["u:Q<|end|>a:«A<|end|>»u:R<|end|>a:«B<|end|>»"]),
        (
            {"prompt": chat("Q", "A", "R"), "completion": "B"},
            {},
            ["u:Q<|end|>a:A<|end|>u:R<|end|>a:«B<|end|>»"],
        ),
        (
            {"messages": [chat("Q")[0], chat("Q", "A")[1] | {"weight": 0}, *chat("R", "B")]},
            {},
            ["u:Q<|end|>a:A<|end|>u:R<|end|>a:«B<|end|>»"],
        ),
    ],
)
def test_each_layout_trains_on_the_assistants_words_and_the_end_of_its_turn(load, row, settings, expected):
    assert marked(load([row], **settings)) == expected


@pytest.mark.parametrize(
    "mark", [{"weight": "0"}, {"weight": 0.0}, {"train": False}, {"loss": False, "weight": 1}]
)
def test_other_marks_of_a_turn_that_is_only_context(load, mark):
    question, answer = chat("Q", "A")
    assert marked(load([{"messages": [question, answer | mark, question, answer | {"weight": 1}]}])) == [
        "u:Q<|end|>a:A<|end|>u:Q<|end|>a:«A<|end|>»"
    ]
    with pytest.raises(UserError, match=r"row 1: a turn's weight must be 0 or 1, not 0.5"):
        load([{"messages": [question, answer | {"weight": 0.5}]}])


def test_a_worked_answer_is_both_trained_and_graded_by(load):
    corpus = load([{"question": "Q", "answer": "So.\n#### 1,200"}], response_column="answer")
    assert (
        marked(corpus) == ["u:Q<|end|>a:«So.\n#### 1,200<|end|>»"]
        and corpus.train[0].problem.answer == "1200"
    )


def test_a_turn_that_the_template_rewrites_is_trained_in_the_context_that_it_had(load):
    first, second = "<think>\none\n</think>\n\nA", "<think>\ntwo\n</think>\n\nB"
    opening = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert marked(load([{"messages": chat("Q", first, "R", second)}], trls("qwen3", "<|im_end|>"))) == [
        f"{opening}«{first}<|im_end|>»",
        f"{opening}A<|im_end|>\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n«{second}<|im_end|>»",
    ]


def test_text_that_only_the_prompt_has_is_context(load):
    assert marked(load([{"messages": chat("Q", "A", "R", "B")}], tiny(thinking=False))) == [
        "u:Q<|end|>a:<think></think>«A<|end|>»",
        "u:Q<|end|>a:A<|end|>u:R<|end|>a:<think></think>«B<|end|>»",
    ]


def test_reasoning_that_only_the_template_has_is_context(load):
    [text] = marked(load([{"messages": chat("Q", "think")}], trls("qwen3", "<|im_end|>")))
    assert text.endswith("assistant\n<think>\n\n</think>\n\n«think<|im_end|>»")


def test_reasoning_is_trained_where_the_template_would_drop_it(load):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}a:<think>\n{% endif %}"
    )
    apart = [chat("R")[0], {"role": "assistant", "reasoning_content": "so", "content": "B"}]
    corpus = load([{"messages": chat("Q", "<think>\nhm</think>A")}, {"messages": apart}], tiny(template))
    assert marked(corpus, 0) == ["u:Q<|end|>a:<think>\n«hm</think>A<|end|>»"]
    assert marked(corpus, 1) == ["u:R<|end|>a:<think>\n«so\n</think>\n\nB<|end|>»"]


def test_a_base_model_learns_to_end_with_a_token_that_stops_it(load):
    row = {"messages": chat("Q", "A")}
    assert marked(load([row], tiny(stops=[EOS]))) == ["u:Q<|end|>a:«A<|eos|>»"]
    assert marked(load([row], tiny(None))) == ["Q\n«A<|eos|>»"]


@pytest.mark.parametrize("name", sorted(path.stem for path in TEMPLATES.glob("*.jinja")))
def test_every_template_trains_each_turn_once_and_no_word_of_the_users(load, name):
    stops = re.findall(
        r"<\|(?:im_end|eot_id|end|return|END_OF_TURN_TOKEN)\|>|<end_of_turn>|<turn\|>",
        (TEMPLATES / f"{name}.jinja").read_text(),
    )
    try:
        renderer = trls(name, *stops, "<|eos|>")
        corpus = load([{"messages": chat("QQ1", "AA1", "QQ2", "AA2")}], renderer)
    except UserError as error:
        assert "chat template" in str(error) and re.search("vl|llava|idefics|paligemma", name)
        return
    turns = re.findall("«(.*?)»", "".join(marked(corpus)), re.DOTALL)
    assert [re.findall(r"[QA]{2}\d", turn) for turn in turns] == [["AA1"], ["AA2"]]
    assert all(len(re.findall("|".join(map(re.escape, [*stops, "<|eos|>"])), turn)) == 1 for turn in turns)


def test_calls_are_trained_and_results_are_not_and_a_rows_tools_are_shown(load):
    turns = [{"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "one"}]
    row = {"messages": [*chat("Q"), *turns, chat("Q", "A")[1]], "tools": [ADD]}
    [text] = marked(load([row], trls("qwen2_5", "<|im_end|>")))
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert re.findall("«(.*?)»", text, re.DOTALL) == [call, "A<|im_end|>"]
    assert "Adds." in text and "one" in text
    with pytest.raises(UserError, match="row 1: the model's chat template leaves out the row's tools"):
        load([row])
    as_text = 'u:Q<|end|>a:«{"name": "add", "arguments": {"a": 1}}<|end|>»t:one<|end|>a:«A<|end|>»'
    assert marked(load([{"messages": row["messages"]}])) == [as_text]  # as in a prompt


def test_rows_that_are_too_long_or_empty_are_counted_and_none_is_cut(load):
    texts = ["x" * 50, "x" * 51, " ", "y", "y"]  # the first makes 58 tokens
    corpus = load([{"prompt": "Q", "completion": text} for text in texts], tiny(limit=58))
    assert [marked(corpus, at) for at in range(len(corpus.train))] == [
        [f"u:Q<|end|>a:«{text}<|end|>»"] for text in ("x" * 50, "y")
    ]
    counts = corpus.counts["train"]["rows"]
    assert (counts["too_long"], counts["no_response"], counts["duplicates"]) == (1, 1, 1)


def test_a_questions_responses_are_held_out_together_and_only_answers_are_graded(load):
    rows = [
        {"prompt": f"Q{i}", "completion": c, "answer": i if i % 2 else None} for i in range(50) for c in "AB"
    ]
    corpus = load(rows, eval="auto")
    held, trained = (
        [own.problem.messages[0]["content"] for own in s] for s in (corpus.evals["holdout"], corpus.train)
    )
    assert len(held) == 20 and len(trained) == 80 and set(held).isdisjoint(trained)
    assert all((own.reward == NO_REWARD) == (own.problem.answer is None) for own in corpus.evals["holdout"])
    assert len(corpus.graded["holdout"]) == sum(int(question[1:]) % 2 for question in held)


def test_rows_with_no_response_column_are_refused(load):
    with pytest.raises(
        UserError, match=r"no response column .* 'question', 'answer'; name it with data.response_column"
    ):
        load([{"question": "Q", "answer": "A"}])
    with pytest.raises(UserError, match="there is no response column 'reply'"):
        load([{"question": "Q", "response": "A"}], response_column="reply")
