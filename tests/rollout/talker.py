"""A tiny random model that calls tools: each of some tokens spells a whole call, and many end a turn."""

import json

from tests.tiny import END, EOS, tiny_model, tiny_tokenizer

# Like Qwen3's, it rewrites earlier turns: only the last keeps its text.
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }}<|end|>{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.role != 'assistant' or loop.revindex < 3 %}{{ m.content }}"
    "{% endif %}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
SOURCE = '''
import os, random, time

def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b

async def odd(kind: str) -> str:
    """Misbehaves.

    Args:
        kind: How.
    """
    if kind == "raises":
        raise KeyError("no")
    return "<|end|>"

def stuck(a: int, b: int) -> int:
    os.mkdir(os.environ["MARK"])  # only the first call gets past this
    os.kill(int(os.environ["DRIVER"]), 15)
    time.sleep(600)

def counted(response, problem, messages):
    assert messages[-1]["role"] == "assistant" and messages[: len(problem.messages)] == problem.messages
    return float((len(response) + len(messages)) % 2)

class Echo:
    def __init__(self, problem):
        self.left, self.heard = 1 + problem["answer"].count("6"), []
        assert problem.question

    async def step(self, text):
        self.heard.append(text)
        return f"{len(text)}/{random.randrange(10)}" if len(self.heard) <= self.left else None

class Game(Echo):
    def reward(self):
        return float(sum(map(len, self.heard)) % 2)

class Sum:
    def reset(self, **row):
        self.total = random.randrange(3)
        return f" Start at {self.total}."

    def add(self, a: int, b: int) -> int:
        """Adds to the total."""
        self.total += a
        return self.total

    def get_reward(self):
        return float(self.total % 2)

def large(environments, prompts, completions, **row):
    assert all("Start at" in prompt for prompt in prompts)
    return [10.0 * (own.total > 12) for own in environments]

class Broken(Game):
    def step(self, text):
        return 1 / 0
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLS = [call("add", a=a, b=7) for a in range(24)]
CALLS += [call("odd", kind="raises"), call("odd", kind="control"), call("none"), "<tool_call>{</tool_call>"]


def save_talker(folder, calls=CALLS):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(calls)
    size = len(tokenizer) + 65
    stops = [EOS, END, *range(len(tokenizer), size)]
    tokenizer.add_tokens([f"<|stop {number}|>" for number in stops[2:]], special_tokens=True)
    tiny_model(vocab_size=size, eos_token_id=stops).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
