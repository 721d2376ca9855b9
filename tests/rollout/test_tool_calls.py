"""Calls are read as the model wrote them, for every chat template that TRL carries."""

import json
import random
import re
from functools import cache
from pathlib import Path

import pytest

from pepo_rl.data.prompts import QUESTION, PromptRenderer
from pepo_rl.errors import UserError
from pepo_rl.rollout.chat import Chat
from pepo_rl.rollout.tool_calls import ToolCall
from tests.rollout.test_chat import TEMPLATES
from tests.tiny import tiny_tokenizer

HERE = Path(__file__).parent
CASES = [json.loads(line) for line in (HERE / "turns.cases.jsonl").read_text().splitlines()]
TYPES = {
    "scale": {"value": "integer", "factor": "integer"},
    "store": {"text": "string"},
    "mix": {"a": "string", "b": "string", "c": "integer", "d": "number", "e": "boolean", "f": "array"},
}
SCHEMAS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": name,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind, "description": key} for key, kind in own.items()},
            },
        },
    }
    for name, own in TYPES.items()
]
STOPS = {
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "gemma": ["<turn|>", "<|tool_response>", "<eos>"],
    "glm": ["<|user|>", "<|observation|>", "<|endoftext|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "mistral": ["</s>"],
    "laguna": ["</assistant>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "muse": ["<|eot|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "": ["<|im_end|>", "<|endoftext|>"],
}
MUST_WORK = r"(qwen3|qwen2_5(?!_vl)|gemma4|glm|gptoss|llama3_[12](?!_v2)|nemotron|mistral_(large|medium))"
PIECES = [
    *(" ", " " * 130, "\n", "\n\n", "\t", "\r\n", '"', "'", "\\", "\\n", "{", "}", "[", ",", ":", "é", "😀"),
    *("\x01", "x", "007", "1.0", "null", "None", "true", "&lt;", "<think>", "</think>", "<tool_call>"),
    *("</tool_call>", "</parameter>x", "</function>", "</arg_value>x", "<tool_call|>", "<channel|>"),
    *("[TOOL_CALLS]", "<|message|>", '{"name": "store", "parameters": {}}'),
]


@cache
def chat_for(name, tools=True):
    stops = next(own for start, own in STOPS.items() if start in name)
    tokenizer = tiny_tokenizer()
    file = HERE / name if name.endswith(".jinja") else TEMPLATES / f"{name}.jinja"
    return chat_of(tokenizer, file.read_text(), stops, tools)


def chat_of(tokenizer, template, stops, tools=True):
    tokenizer.chat_template = template
    tokenizer.add_tokens(
        sorted({*re.findall(r'<\|[\w"]+\|?>|<\w+\|>', template), *stops}), special_tokens=True
    )
    tokenizer.eos_token = stops[0]
    renderer = PromptRenderer(tokenizer, tools=SCHEMAS if tools else ())
    return Chat(renderer, tokenizer.convert_tokens_to_ids(stops), "other"), renderer, stops


def read(name, turn, opens_reasoning=False):
    calls = chat_for(name)[0].tool_calls(turn, opens_reasoning)[1]
    return ["error" if call.fault else [call.name, call.arguments] for call in calls]


def between(name, stop, *answers):
    chat, renderer, _ = chat_for(name, answers[0]["role"] == "tool")
    tokenizer = renderer.tokenizer
    return tokenizer.decode(chat.between_turns(tokenizer.convert_tokens_to_ids(stop), answers))


def written(name, call):
    """The turn in which the template makes this call."""
    _, renderer, stops = chat_for(name)
    said = {"role": "assistant", "content": "", "tool_calls": [call.entry() | {"id": "call00000"}]}
    answer = {"role": "tool", "name": call.name, "tool_call_id": "call00000", "content": "ANSWER"}
    turn = renderer.text([QUESTION, said, answer]).rpartition(QUESTION["content"])[2].partition("ANSWER")[0]
    return max(re.split("|".join(map(re.escape, stops)), turn)[:-1], key=lambda part: call.name in part)


def random_call(chance):
    def text():
        return "".join(chance.choices(PIECES, k=chance.randrange(5)))

    values = {
        "a": text(),
        "b": text(),
        "c": chance.randint(-(10**20), 10**20),
        "d": chance.uniform(-1, 1) ** 9,
    }
    values |= {"e": chance.random() < 0.5, "f": [text(), 1, {"key": [None, text()]}, []]}
    return ToolCall("mix", dict(chance.sample(sorted(values.items()), chance.randrange(7))))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(file.stem, marks=[pytest.mark.long] * file.stem.endswith("_training"))
        for file in sorted(TEMPLATES.glob("*.jinja"))
    ],
)
def test_random_arguments_are_read_back_unchanged_or_the_template_is_refused(name):
    try:
        chat_for(name)
    except UserError:
        assert not re.match(MUST_WORK, name)
        return
    chance = random.Random(name)
    for call in (random_call(chance) for _ in range(60)):
        turn = written(name, call)
        # As JSON, so that 1 is not taken for True.
        assert json.dumps(read(name, turn), sort_keys=True) == json.dumps([call[:2]], sort_keys=True), turn


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe", "gemma4", "gptoss", "mistral_medium_3_5"])
def test_a_damaged_call_never_runs_with_fewer_arguments_or_passes_for_an_answer(name):
    call = ToolCall("scale", {"value": 6, "factor": 7})
    turn = written(name, call)
    for cut in re.finditer(r'</?(parameter|arg_\w+|function)\b[^>]*>|[{}",:]', turn):
        found = read(name, turn[: cut.start()] + turn[cut.end() :])
        assert found in (["error"], [["scale", call.arguments]]), cut


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_reported_inputs(case):
    if case["try"] == "between":
        assert between(case["template"], case["stop"], case["answer"]) in case["right"]
    elif "refused" in case["right"]:
        with pytest.raises(UserError, match="cannot be read"):
            chat_for(case["template"])
    else:
        assert read(case["template"], case["turn"]) in case["right"]


SCALE, BODY = ["scale", {"value": 6}], '{"name": "scale", "parameters": {"value": 6}}'
THOUGHT = "<|channel|>analysis<|message|>I could send <think> to=functions.scale.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "turn", "expected"),
    [
        ("llama3_1", f"<|python_tag|>{BODY}; {BODY} Done.", [SCALE, SCALE]),
        ("llama3_1", '```json\n{"parameters": {"value": "6"}, "name": "scale"}\n```', [SCALE]),
        ("llama3_1", BODY[:-1], ["error"]),
        ("llama3_1", BODY.replace('"', "'"), ["error"]),
        ("llama3_1", BODY + ', "factor": 7}', ["error"]),
        ("llama3_1", BODY.replace("scale", "other"), ["error"]),
        ("llama3_1", "<|python_tag|>print(6)", ["error"]),
        ("llama3_1", 'It is {"name": "Paris"}.', []),
        ("qwen3", f"<tool_call>{BODY}</tool_call>", [SCALE]),
        ("qwen3", f"{BODY}</tool_call>", ["error"]),
        ("qwen3", '<tool_call>{"name": "scale", "value": 6}</tool_call>', ["error"]),
        ("qwen3", '<tool_call>{"name": "scale", "arguments": {"value": 6, "value": 7}}', ["error"]),
        ("qwen3", f"<think>Write <tool_call> first.</think><tool_call>{BODY}</tool_call>", [SCALE]),
        ("qwen3", f"Perhaps <tool_call>{BODY}</tool_call>, or <tool_call></think>42", []),
        ("qwen3", '<tool_call>{"text": "</think>"</tool_call>', ["error"]),
        ("qwen3_6", "<function=scale><parameter=value>6</parameter></function>", [SCALE]),
        ("glm4moe", "<tool_call>scale value=6</tool_call>", ["error"]),
        ("gptoss", THOUGHT + "<|channel|>final<|message|>42", []),
        (
            "gptoss",
            THOUGHT + '<|channel|>commentary to=functions.scale <|constrain|>json<|message|>{"value":6}',
            [SCALE],
        ),
        ("gptoss", ' to=functions.scale<|channel|>commentary json<|message|>{"value":6}', [SCALE]),
        ("gptoss", "<|channel|>analysis to=browser.search<|message|>{}", ["error"]),
    ],
)
def test_calls_as_models_write_them(name, turn, expected):
    assert read(name, turn) == expected


def test_llama_is_answered_though_its_template_takes_one_call():
    answers = [{"role": "tool", "name": "scale", "content": text} for text in ("one", "two")]
    assert re.findall(r'ipython\S+\s+"(\w+)"', between("llama3_1", "<|eom_id|>", *answers)) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "stop", "start"),
    [
        ("glm4moe", "<|observation|>", "\n<tool_response>"),
        ("glm4moe", "<|user|>", "<|observation|>\n<tool_response>"),
        ("gemma4", "<turn|>", "<|tool_response>response:scale"),
        ("gptoss", "<|call|>", "<|start|>functions.scale to=assistant"),
        ("qwen3", "<|endoftext|>", "\n<|im_start|>user"),
    ],
)
def test_an_output_has_its_role_whichever_token_ended_the_turn(name, stop, start):
    assert between(name, stop, {"role": "tool", "name": "scale", "content": "42"}).startswith(start)


def test_a_template_that_only_explains_its_calls_is_read_so():
    template = (TEMPLATES / "lfm2.jinja").read_text()
    chat, *_ = chat_of(tiny_tokenizer(), "Put JSON in <tool_call> tags." + template, ["<|im_end|>"])
    assert chat.tool_calls(f"<tool_call>{BODY}</tool_call>", False) == ("", [ToolCall(*SCALE)])


def test_a_tokenizers_own_response_template_reads_another_format():
    tokenizer, template = tiny_tokenizer(), (HERE / "needs_tools.jinja").read_text()
    template = re.sub(
        "<tool_call>.*</tool_call>", "<{{ c.function.name }}!{{ c.function.arguments|tojson }}!>", template
    )
    entry = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"<(?P<name>\w+)!", "close": "!>", "content": "json", "repeats": True}
    tokenizer.response_template = {
        "start_anchor": "assistant",
        "fields": {"tool_calls": field | {"transform": entry}},
    }
    chat, *_ = chat_of(tokenizer, template, ["<|im_end|>"])
    assert chat.tool_calls('So: <scale!{"value": 6}!>', False) == ("So:", [ToolCall(*SCALE)])
    assert "malformed" in chat.tool_calls("<scale!{!>", False)[1][0].fault
