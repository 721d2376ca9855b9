"""Rows read back the same, whichever of datasets' and pandas' writers saved them."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset, Features, Json, List, Value

from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.errors import UserError
from tests.tiny import tiny_tokenizer

PIECES = ["a", " ", "'", '"', "\\", "\n", "é", "' '", "}\n {", "array(", "] [", "...", ",", "np.", "1 2"]
WRITERS = {
    "a.csv": lambda rows, name: rows.to_csv(name),
    "a.jsonl": lambda rows, name: rows.to_json(name),
    "a.parquet": lambda rows, name: rows.to_parquet(name),
    "saved": lambda rows, name: rows.save_to_disk(name),
}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def history(text="Scale 6 by 7.", made=None):
    return [
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "tool_calls": [made or call("scale", text=text, by=[7, 8])]},
        {"role": "tool", "name": "scale", "content": "42"},
    ]


def messages(corpus):
    return [prompt.problem.messages for prompt in corpus.train]


def renderer_for(template):
    tokenizer = tiny_tokenizer()
    carried = Path(find_spec("trl").origin).parent / "chat_templates"
    tokenizer.chat_template = (carried / f"{template}.jinja").read_text()
    return PromptRenderer(tokenizer)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("as_json", [False, True])
def test_random_messages_survive_each_writer_of_datasets(load, name, as_json):
    draw = random.Random(0)
    texts = [f"{n}" + "".join(draw.choices(PIECES, k=12)) for n in range(40)]
    prompts = [history(text) for text in texts[:20]]
    prompts += [
        [{"role": "system", "content": text}, {"role": "user", "content": text}] for text in texts[20:]
    ]
    features = Features(prompt=List(Json()), answer=Value("string")) if as_json else None
    WRITERS[name](Dataset.from_list([{"prompt": p, "answer": "1"} for p in prompts], features), name)
    assert messages(load(name, instruction="", renderer=renderer_for("qwen2_5"))) == prompts


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_a_json_cell_is_its_value_at_any_depth(load, name):
    rows = [
        {"prompt": "A", "limits": {"most": 3}, "more": {"cases": [[1], {"a": None}], "note": "{}"}},
        {"prompt": "B", "limits": "any", "more": None},
    ]
    features = Features(
        prompt=Value("string"), limits=Json(), more={"cases": List(Json()), "note": Value("string")}
    )
    WRITERS[name](Dataset.from_list(rows, features), name)
    assert [prompt.problem.columns for prompt in load(name, reward="custom").train] == rows


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
@pytest.mark.parametrize(("index", "indent"), [([7, 3], None), (["x", "y"], 2)])
def test_each_layout_of_pandas_to_json(load, orient, index, indent):
    frame = pd.DataFrame({"question": ["1/2 of 8?", "é?"], "answer": ["4", "025"]}, index)
    frame.to_json("a.json", orient=orient, indent=indent)
    read = [
        (p.problem.messages[0]["content"], p.problem.answer) for p in load("a.json", instruction="").train
    ]
    assert read == [("1/2 of 8?", "4"), ("é?", "025")]


def test_lists_in_numpys_notation_keep_their_members_and_answers_stay_as_typed(load, write):
    Dataset.from_list([{"question": "Q", "choices": ["it's", "b c"], "answer": "b c"}]).to_csv("a.csv")
    Dataset.from_list([{"question": "Q", "choices": [10, -20], "answer": "A"}]).to_csv("b.csv")
    write("c.csv", "question,answer\n['a' 'b'] is what?,[1 2 3]\n")
    problems = [load(name, instruction="").train[0].problem for name in ("a.csv", "b.csv", "c.csv")]
    assert [(problem.messages[0]["content"], problem.answer) for problem in problems] == [
        ("Q\n\nA. it's\nB. b c", "B"),
        ("Q\n\nA. 10\nB. -20", "A"),
        ("['a' 'b'] is what?", "[1 2 3]"),
    ]
    Dataset.from_list([{"question": "Q", "words": ["a"] * 2000}]).to_csv("d.csv")
    with pytest.raises(UserError, match="row 2: the list in 'words' was cut short"):
        load("d.csv", reward="custom")


def test_messages_stored_as_text_are_messages_and_other_json_is_a_question(load, write):
    message = {"name": "pat", "content": "Q", "role": "user"}
    forms = [[message], message, {"messages": [message]}, [json.dumps(message)]]
    for cell in [*map(json.dumps, forms), *forms, repr([message]), "\n" + json.dumps([message], indent=2)]:
        corpus = load(write("a.jsonl", [{"prompt": cell, "answer": 1}]), instruction="")
        assert messages(corpus) == [[{"role": "user", "content": "Q"}]]
    staff = json.dumps([{"name": "pat", "role": "admin"}])
    assert (
        messages(load(write("a.jsonl", [{"prompt": staff, "answer": 1}]), instruction=""))[0][0]["content"]
        == staff
    )
    with pytest.raises(UserError, match="row 1: 'prompt' opens like a list of messages"):
        load(write("a.jsonl", [{"prompt": json.dumps([message])[:-2], "answer": 1}]))


def test_tool_history_reaches_the_model_as_the_template_writes_it(load, write):
    as_openai = history(made={"id": "c1", "function": {"name": "scale", "arguments": '{"by": 7}'}})
    as_openai[1]["content"] = None
    other = history(made=call("scale", by=8))
    rows = [{"prompt": prompt, "answer": n} for n, prompt in enumerate([as_openai, other])]
    renderer = renderer_for("qwen2_5")
    corpus = load(write("a.jsonl", rows), instruction="Box it.", renderer=renderer)
    for prompt, by in zip(corpus.train, (7, 8), strict=True):
        expected = history("Scale 6 by 7.\n\nBox it.", call("scale", by=by))
        text = renderer.tokenizer.apply_chat_template(expected, tokenize=False, add_generation_prompt=True)
        assert renderer.tokenizer.decode(prompt.ids) == text and len(prompt.ids) <= corpus.longest_prompt


def test_a_struct_does_not_give_a_call_the_arguments_of_another(load, write):
    prompts = [history(made=call("scale", by=7)), history(made=call("scale", to="x"))]
    name = write("a.parquet", [{"prompt": prompt, "answer": 1} for prompt in prompts])
    assert messages(load(name, instruction="", renderer=renderer_for("qwen2_5"))) == prompts


def test_no_template_loses_a_call_or_its_result_unnoticed(load, write, renderer):
    name = write("a.jsonl", [{"prompt": history(made=call("scale", by=7)), "answer": 1}])
    text = renderer.tokenizer.decode(load(name).train[0].ids)
    assert 'a:{"name": "scale", "arguments": {"by": 7}}' in text and "t:42" in text
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    with pytest.raises(UserError, match=r"row 1: .* template leaves out the tool result in message 3"):
        load(name, renderer=PromptRenderer(tokenizer))
