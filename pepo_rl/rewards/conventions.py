"""The arguments of a reward that was written for TRL or for verl."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

from pepo_rl.records import Message, Problem, Response


def turns_of(response: Response) -> list[Message]:
    return list(response.turns) or [{"role": "assistant", "content": response.text}]


def verl_arguments(problem: Problem, source: str, response: Response) -> dict[str, Any]:
    """The gold is the row's own value where it has verl's layout, as that may be a dict or a list."""
    columns = dict(problem.columns)
    model = columns.get("reward_model")
    holder = model if isinstance(model, Mapping) else columns
    return {
        "solution_str": response.text,
        "ground_truth": holder.get("ground_truth", problem.answer),
        "data_source": columns.get("data_source", source),
        "extra_info": columns.get("extra_info") or {},
    }


def trl_arguments(problem: Problem, responses: Sequence[Response], steps: int | None) -> dict[str, Any]:
    """Lists with one entry for each response."""
    columns = ({} if problem.answer is None else {"answer": problem.answer}) | dict(problem.columns)
    chat = any(isinstance(columns.get(name), list) for name in ("prompt", "messages"))
    shape: Any = list if chat else _Text
    arguments: dict[str, Any] = {name: [value] * len(responses) for name, value in columns.items()}
    arguments.pop("completion_ids", None)
    arguments.pop("prompt", None)
    arguments |= {
        "prompts": [shape(problem.messages) for _ in responses],
        "completions": [shape(turns_of(response)) for response in responses],
        "trainer_state": SimpleNamespace(global_step=responses[0].policy_version, max_steps=steps),
    }
    ids = [response.ids for response in responses]
    return arguments | ({} if None in ids else {"completion_ids": ids})


class _Text(str):
    """The text of the last message, which also answers `text[0]["content"]`.

    TRL passes text for plain rows and messages for chats. Here a plain row becomes a chat, so it may meet a
    reward of either kind, and one that was handed the other shape could score 0 without an error.
    """

    messages: list[dict[str, str]]

    def __new__(cls, messages: list[dict[str, str]]) -> Self:
        text = super().__new__(cls, messages[-1]["content"] if messages else "")
        text.messages = messages
        return text

    def __getitem__(self, place: Any) -> str:
        if isinstance(place, int) and -len(self.messages) <= place < len(self.messages):
            character = _Character(str(self)[place:][:1])
            character.get = self.messages[place].get
            return character
        return super().__getitem__(place)

    def __reduce__(self) -> Any:
        return str, (str(self),)


class _Character(str):
    get: Any

    def __getitem__(self, key: Any) -> str:
        return self.get(key) if isinstance(key, str) else super().__getitem__(key)
