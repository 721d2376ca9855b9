"""Renders a supervised example: each assistant turn, in the context that the model would have had."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pepo_rl.data.prompts import QUESTION, PromptRenderer, inside_reasoning
from pepo_rl.data.rows.columns import Messages
from pepo_rl.data.rows.instructions import chat_marker
from pepo_rl.data.rows.responses import is_trained
from pepo_rl.errors import UserError
from pepo_rl.records import Demonstration, Example, Ids, Message, Problem, Prompt

_MARK = "probe_mark"


class ExampleRenderer(PromptRenderer):
    """A turn is what the template adds to the prompt before it, as far as the token that ends it."""

    def __init__(
        self, tokenizer: Any, thinking: bool | None, tools: Sequence[Any], stop_ids: Sequence[int], limit: int
    ) -> None:
        super().__init__(tokenizer, thinking, None, tools)
        if not stop_ids:
            raise UserError("model.path declares no end-of-sequence token, so it could not learn to stop")
        self.limit: int = limit
        self._stops = [tokenizer.decode([stop], skip_special_tokens=False) for stop in stop_ids]
        said = [QUESTION, {"role": "assistant", "content": _MARK}]
        self._closing = self.text(said, add_generation_prompt=False).rpartition(_MARK)[2]
        # GLM's turn ends with the token that opens the next. A base model's template may use one that is
        # none of its stop tokens, and then its own takes that one's place.
        before_next = self.text([*said, QUESTION]).rpartition(_MARK)[2].partition(QUESTION["content"])[0]
        own = tokenizer.eos_token if tokenizer.eos_token in self._stops else self._stops[0]
        self._end = self._through_stop(self._closing) or self._through_stop(before_next) or own

    def render(self, problem: Problem, index: int, source: str, reward: str | None) -> Prompt:
        prompt = super().render(problem, index, source, reward)
        if not isinstance(problem, Example):
            return prompt
        try:
            sequences = self.demonstrations(problem)
        except UserError as error:
            raise UserError(f"{source}, problem {problem.id}: {error}") from None
        return replace(prompt, demonstrations=sequences if _longest(sequences) <= self.limit else ())

    def tokens(self, problem: Problem) -> int:
        return (
            _longest(self.demonstrations(problem))
            if isinstance(problem, Example)
            else super().tokens(problem)
        )

    def history_tokens(self, problem: Problem) -> int:
        return self.tokens(problem) if isinstance(problem, Example) else super().history_tokens(problem)

    def demonstrations(self, example: Example) -> tuple[Demonstration, ...]:
        """A turn joins the sequence before it, unless the template has rewritten that."""
        sequences: list[Demonstration] = []
        for context, turn in self._turns(example):
            ids, trained, prompt = turn, np.ones(len(turn), bool), context
            if sequences:
                last = sequences[-1]
                known = np.concatenate([last.prompt_ids, last.ids])
                if np.array_equal(context[: len(known)], known):
                    between, prompt = context[len(known) :], sequences.pop().prompt_ids
                    ids = np.concatenate([last.ids, between, turn])
                    trained = np.concatenate([last.trained, np.zeros(len(between), bool), trained])
            sequences.append(Demonstration(prompt, ids, trained))
            if len(prompt) + len(ids) > self.limit:  # it is left out, however it goes on
                break
        return tuple(sequences)

    def _turns(self, example: Example) -> Iterator[tuple[Ids, Ids]]:
        messages = [*example.messages, *example.continuation]
        options = {"tools": list(example.tool_schemas)} if example.tool_schemas else {}
        if options and self.prompt_text(example.messages, **options) == self.prompt_text(
            example.messages, tools=None
        ):
            raise UserError("the model's chat template leaves out the row's tools")
        for at in range(len(example.messages), len(messages)):
            if not is_trained(messages[at]):
                continue
            context = self.prompt_text(messages[:at], **options)
            if messages[at - 1]["role"] == "tool":
                marked = [*messages[: at - 1], messages[at - 1] | {"content": _MARK}]
                if _MARK not in self.prompt_text(marked, **options):
                    raise UserError(f"the model's chat template leaves out the tool result in message {at}")
            turn = self._turn(context, messages[: at + 1], options)
            before, whole = self._encode(context), self._encode(context + turn)
            if np.array_equal(whole[: len(before)], before):
                yield before, whole[len(before) :]
            else:  # a token spans the two, which the model could not have written
                yield before, np.array(self.tokenizer.encode(turn, add_special_tokens=False), np.int32)

    def _turn(self, context: str, messages: Messages, options: dict[str, Any]) -> str:
        turn = messages[-1]
        if self.templated and not chat_marker(messages[:-1]):
            with suppress(ValueError):
                return self._ended(self._as_templated(context, messages, options))
        if turn.get("tool_calls"):
            raise UserError(
                f"the model's chat template cannot write the tool call in message {len(messages)}"
            )
        # The prompt ends otherwise than a past turn begins, or the template drops a part, as of reasoning.
        text, reasoning = turn["content"], _reasoning(turn)
        text = f"<think>\n{reasoning}\n</think>\n\n{text}" if reasoning else text
        if inside_reasoning(context[-64:]):
            text = text.lstrip().removeprefix("<think>").lstrip()
            text = text if "</think>" in text else f"</think>\n\n{text}"
        return self._ended(text)

    def _as_templated(self, context: str, messages: Messages, options: dict[str, Any]) -> str:
        turn = messages[-1]
        whole = self.prompt_text(messages, add_generation_prompt=False, **options)
        if whole.startswith(context):
            text = whole[len(context) :]
        elif turn.get("tool_calls"):  # only the template knows their form
            opening = self.prompt_text(
                [*messages[:-1], {"role": "assistant", "content": _MARK}],
                add_generation_prompt=False,
                **options,
            ).rpartition(_MARK)[0]
            text = whole[len(opening) :] if whole.startswith(opening) else ""
            text = (
                f"</think>\n\n{text}" if inside_reasoning(context[-64:]) and "</think>" not in text else text
            )
        else:
            raise ValueError
        names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
        pieces = (
            f"{_reasoning(turn)} {turn['content']}".replace("<think>", " ").replace("</think>", " ").split()
        )
        if not all(piece in text for piece in (*names, *pieces[:8], *pieces[-8:])):
            raise ValueError
        return text.removesuffix(self._closing)

    def _ended(self, text: str) -> str:
        """A response that was saved with its stop token gets no second one, nor does a call with its own."""
        return text.rstrip() if text.rstrip().endswith(tuple(self._stops)) else text + self._end

    def _through_stop(self, text: str) -> str:
        ends = [text.index(stop) + len(stop) for stop in self._stops if stop in text]
        return text[: min(ends, default=0)]


def _reasoning(turn: Message) -> str:
    return str(turn.get("reasoning_content") or turn.get("thinking") or "")


def _longest(sequences: Sequence[Demonstration]) -> int:
    return max(len(own.prompt_ids) + len(own.ids) for own in sequences)
