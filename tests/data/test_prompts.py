import pytest

from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.errors import UserError
from pepo_rl.records import Problem
from tests.tiny import BOS, TEMPLATE, tiny_tokenizer

PLAIN = "{% for m in messages %}{{ m['content'] }}<|end|>{% endfor %}a:"
OPENING = PLAIN + "<think>\n"


def rendered(template, thinking=None, text="2 × 2?"):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    prompt = PromptRenderer(tokenizer, thinking).render(
        Problem("1", [{"role": "user", "content": text}], "4"), 0, "sums", None
    )
    return prompt, tokenizer


@pytest.mark.parametrize("thinking", [None, True, False])
def test_ids_are_the_templates_with_one_bos(thinking):
    prompt, tokenizer = rendered(TEMPLATE, thinking)
    options = {} if thinking is None else {"enable_thinking": thinking}
    expected = tokenizer.apply_chat_template(prompt.problem.messages, add_generation_prompt=True, **options)
    assert prompt.ids.tolist() == expected["input_ids"]
    assert prompt.ids.tolist().count(BOS) == 1
    assert tokenizer.decode(prompt.ids).endswith("<think></think>") == (thinking is False)
    assert not prompt.opens_reasoning


@pytest.mark.parametrize(("template", "thinking"), [(PLAIN, True), (None, True), (OPENING, False)])
def test_a_switch_that_would_be_ignored_is_refused(template, thinking):
    with pytest.raises(UserError, match=r"model\.thinking=.* would have no effect"):
        rendered(template, thinking)


@pytest.mark.parametrize(
    ("template", "thinking", "text", "opens"),
    [
        (PLAIN, False, "Q", False),
        (PLAIN, None, "Use <think> tags.", False),
        (OPENING, True, "Q", True),
        (OPENING + "Okay,", None, "End with </think>.", True),
        (PLAIN + "{% if thinking %}<think>{% endif %}", True, "Q", True),
        (PLAIN + "{% if thinking %}<think>{% endif %}", False, "Q", False),
    ],
)
def test_only_the_template_opens_reasoning(template, thinking, text, opens):
    assert rendered(template, thinking, text)[0].opens_reasoning == opens


def test_without_a_template_the_prompt_is_plain_text_after_one_bos():
    prompt, tokenizer = rendered(None)
    assert tokenizer.decode(prompt.ids) == "<|bos|>2 × 2?\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1]['content'] }}", "leaves out the system message"),
        ("{% if messages|length > 1 %}{{ raise_exception('No system') }}{% endif %}" + PLAIN, "No system"),
    ],
)
def test_a_system_prompt_that_the_template_cannot_carry_is_refused(load, template, message):
    with pytest.raises(UserError, match=message):
        load("word_problems", system_prompt="Be brief.", renderer=PromptRenderer(rendered(template)[1]))


def test_a_template_that_repeats_the_text_lets_no_long_prompt_through(load, write):
    renderer = PromptRenderer(rendered(PLAIN + PLAIN)[1])
    rows = [{"question": f"{n:050}", "answer": 1} for n in range(600)] + [{"question": "Q", "answer": 1}]
    corpus = load(write("a.jsonl", rows), renderer=renderer, instruction="", max_prompt_tokens=100)
    assert [len(prompt.ids) for prompt in corpus.train] == [corpus.longest_prompt] == [8]


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day():
    prompt, tokenizer = rendered("{{ strftime_now('%d %b %Y') }} " + PLAIN)
    assert tokenizer.decode(prompt.ids).startswith("26 Jul 2024 2 × 2?")
