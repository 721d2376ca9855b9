"""What a model's chat template says of several turns: how tools are called, and what lies between turns."""

import json
import re
import secrets
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from pepo_rl.data.prompts import QUESTION, PromptRenderer
from pepo_rl.episodes.tools import ToolCall
from pepo_rl.errors import UserError
from pepo_rl.records import Ids, Message
from pepo_rl.rewards.extraction import after_reasoning

_SAID, _OPEN, _CLOSE = (f"mark{secrets.token_hex(12)}" for _ in range(3))  # no text can hold them
_DEEPEST = 64  # JSON's parser goes deeper than pickle can
_LLAMA_3 = {
    "start_anchor": "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r'^\s*(?:<\|python_tag\|>)?\{[^{}]*"name":\s*"(?P<name>[^"]*)",\s*"parameters":',
            "close_pattern": r"\}\s*\Z",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


class Chat:
    """It never renders an episode, as a template may rewrite earlier turns. It renders a stand-in for the
    last turn with the answers to it, and takes what follows the stand-in.
    """

    def __init__(self, renderer: PromptRenderer, stop_ids: Sequence[int], model_type: str) -> None:
        self._renderer, self._tokenizer = renderer, renderer.tokenizer.backend_tokenizer
        self._stop_ids, added = stop_ids, self._tokenizer.get_added_tokens_decoder()
        # Not only the special ones: Qwen's </tool_response> and <think> are merely added.
        self._control = {*stop_ids, *(i for i, t in added.items() if t.special or len(t.content.strip()) > 1)}
        stops = filter(None, (self._tokenizer.decode([i], skip_special_tokens=False) for i in stop_ids))
        self._end_of_turn = re.compile("|".join(map(re.escape, stops)) or "(?!)")
        self._names = [schema["function"]["name"] for schema in renderer.tools]
        self._after_turn([{"role": "user", "content": ""}])
        if self._names:
            if renderer.text([QUESTION]) == renderer.text([QUESTION], tools=None):
                raise UserError(
                    "rollout.tools: the model's chat template does not describe tools; "
                    "choose a model that has been taught them, or use rollout.environment"
                )
            self._after_turn([{"role": "tool", "name": self._names[0], "content": ""}])
            self._response_template = self._choose_response_template(model_type)
            tag = re.search(r"<\|?tool_call>", str(self._response_template).replace("\\", ""))
            self._opener = tag[0] if tag else ""

    def between_turns(self, last_id: int, answers: Sequence[Message]) -> Ids:
        """The ids from the end of the model's turn to the start of its next."""
        end, rest = self._after_turn(answers)
        text, spans = end, []
        for place, piece in enumerate(re.split(f"{_OPEN}|{_CLOSE}", rest)):
            if place % 2:  # a control token of the template's may take the blanks beside it
                spans.append((len(text) + len(piece) - len(piece.lstrip()), len(text) + len(piece.rstrip())))
            text += piece
        ids = self._encode(text + self._renderer.prefill, spans)
        return np.array(ids[bool(end) and last_id in self._stop_ids :], np.int32)

    def tool_calls(self, text: str, opens_reasoning: bool) -> tuple[str, list[ToolCall]]:
        """The calls in a turn, after the words that come with them. Those in its reasoning do not count."""
        said = after_reasoning(text, opens_reasoning) if self._names else None
        if said is None or self._opener not in said:
            return text, []
        # The parser is slow on prose, and quadratic in a run of blanks, so it is given as little as can be.
        rest = said[said.index(self._opener) :]
        try:
            message = self._parse(re.sub(r"(\s{32})\s{96,}", r"\1", rest), self._response_template)
            if self._opener and not message.get("tool_calls"):
                raise ValueError("it does not have the form that was asked for")
            functions = [_decoded(entry.get("function", entry)) for entry in message.get("tool_calls", ())]
            if _depth(functions) > _DEEPEST:
                raise ValueError("it is nested too deeply")
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            return text, [ToolCall("", {}, f"the call is malformed: {error.__cause__ or error!s:.200}")]
        return text.removesuffix(rest).strip() if functions else text, list(map(self._checked, functions))

    def _checked(self, function: Any) -> ToolCall:
        name = str(function.get("name")) if isinstance(function, dict) else ""
        if name not in self._names:
            return ToolCall("", {}, f"the call names no tool; the tools are {', '.join(self._names)}")
        if not isinstance(arguments := function.get("arguments", {}), dict):
            return ToolCall(name, {}, "the call is malformed: its arguments are not an object")
        return ToolCall(name, arguments)

    def _parse(self, text: str, template: dict[str, Any]) -> dict[str, Any]:
        return self._renderer.tokenizer.parse_response(text, template, prefix="", tools=self._renderer.tools)

    def _choose_response_template(self, model_type: str) -> dict[str, Any]:
        """The model's own, or else the first that reads a call back as the chat template writes it."""
        from transformers.cli.serving.utils import get_response_template

        def of(kind: str) -> Any:
            model = SimpleNamespace(config=SimpleNamespace(model_type=kind))
            return get_response_template(self._renderer.tokenizer, model)

        call = ToolCall(self._names[0], {"value": _SAID})
        written, said, rest = self._render(
            [{"role": "tool", "name": call.name, "content": ""}], ""
        ).partition(_SAID)
        # The turn starts with the prompt's end, or with the tag in which the two part ways.
        asked = self._renderer.text([QUESTION])
        apart = (at for at, pair in enumerate(zip(asked, written, strict=False)) if pair[0] != pair[1])
        start = len(asked) if written.startswith(asked) else written.rfind("<", 0, next(apart, 0) + 1)
        turn = written[start:] + said + self._end_of_turn.split(rest)[0]
        for template in filter(None, [*map(of, (model_type, "qwen3", "qwen3_5", "gemma4")), _LLAMA_3]):
            try:
                if not said or self._parse(turn, template).get("tool_calls") == [call.entry()]:
                    return template
            except (ValueError, LookupError, TypeError):
                continue
        raise UserError(
            "rollout.tools: transformers cannot read this model's calls; "
            "give its tokenizer a response_template, or use rollout.environment"
        )

    def _render(self, answers: Sequence[Message], content: str) -> str:
        said: Message = {"role": "assistant", "content": content}
        marked = [answer | {"content": _OPEN + answer["content"] + _CLOSE} for answer in answers]
        for place, answer in enumerate(marked):
            if answer["role"] == "tool":
                answer |= {"name": answer["name"] or self._names[0], "tool_call_id": f"call{place:05d}"}
                entry = ToolCall(answer["name"], {"value": _SAID}).entry() | {"id": answer["tool_call_id"]}
                said.setdefault("tool_calls", []).append(entry)
        return self._renderer.text([QUESTION, said, *marked])

    def _after_turn(self, answers: Sequence[Message]) -> tuple[str, str]:
        """The template's token for the end of a turn, and all that follows it."""
        text = self._render(answers, "")  # Gemma 4 would put a turn's words after its tools' answers
        _, said, rest = (text if _SAID in text else self._render(answers, _SAID)).rpartition(_SAID)
        end = self._end_of_turn.search(rest.partition(_OPEN)[0])
        if not said or rest.count(_OPEN) != len(answers):
            raise UserError(
                f"the model's chat template leaves out a {answers[0]['role']} message after a turn"
            )
        if not end and answers[0]["role"] == "tool":
            raise UserError(
                "rollout.tools: the chat template ends a call with none of the model's stop tokens"
            )
        return (end.group(), rest[end.end() :]) if end else ("", rest)

    def _encode(self, text: str, plain: Sequence[tuple[int, int]]) -> list[int]:
        """A control token that would come from one of the `plain` spans is spelt out, in two halves."""
        encoding, ids = self._tokenizer.encode(text, add_special_tokens=False), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token not in self._control or not any(max(start, a) < min(end, b) for a, b in plain):
                ids.append(token)
            elif end - start > 1:
                for half in (text[start : (start + end) // 2], text[(start + end) // 2 : end]):
                    ids += self._encode(half, [(0, len(half))])
        return ids


def _decoded(function: Any) -> Any:
    """Granite 4 often writes its arguments as a string of JSON, as OpenAI's API does."""
    encoded = isinstance(function, dict) and isinstance(function.get("arguments"), str)
    return function | {"arguments": json.loads(function["arguments"])} if encoded else function


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)
