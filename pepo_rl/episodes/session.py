"""What answers the model in one episode: its tools, and its environment."""

import asyncio
import itertools
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from pepo_rl.episodes.chat import Chat
from pepo_rl.episodes.tools import ToolCall
from pepo_rl.episodes.workers import CallFailed, Worker, Workers
from pepo_rl.records import Ids, Message, Prompt, Verdict
from pepo_rl.seeds import derive_seed


@dataclass(frozen=True)
class World:
    """What the episodes of a job share."""

    chat: Chat
    workers: Workers
    has_environment: bool
    environment_scores: bool


class Session:
    def __init__(self, world: World | None, prompt: Prompt, seed: int) -> None:
        self._world, self._prompt = world, prompt
        self._seeds = (derive_seed(seed, "call", call) for call in itertools.count())
        self._held = AsyncExitStack()
        self._environment: Worker | None = None
        self._failure: Verdict | None = None
        self.calls = self.errors = 0  # of tools

    async def aclose(self) -> None:
        await self._held.aclose()

    async def answer(self, text: str, *, last: bool) -> tuple[Message, list[Message]]:
        """The model's turn as a message, and the messages that answer it. With none, the episode ends."""
        said: Message = {"role": "assistant", "content": text}
        if not (world := self._world):
            return said, []
        said["content"], calls = world.chat.tool_calls(text, self._prompt.opens_reasoning)
        if calls:
            said["tool_calls"] = [call.entry() for call in calls]
            uses = [] if last else [self._use(call, next(self._seeds)) for call in calls]
            return said, list(await asyncio.gather(*uses))
        reply = await self._ask_environment("step", text) if world.has_environment else None
        return said, [] if last or reply is None else [{"role": "user", "content": reply}]

    def encode(self, answers: list[Message], after: Ids) -> Ids:
        assert self._world
        return self._world.chat.between_turns(int(after[-1]), answers)

    async def verdict(self) -> Verdict | None:
        """The environment's score or its failure. None leaves the episode to the reward."""
        if not (self._world and self._world.environment_scores) or self._failure:
            return self._failure
        score = await self._ask_environment("reward")
        return self._failure or (Verdict(0.0, "unscored") if score is None else Verdict(score, "ok"))

    async def _use(self, call: ToolCall, seed: int) -> Message:
        assert self._world
        self.calls += 1
        try:
            if call.fault:
                raise CallFailed(call.fault)
            async with self._world.workers.take("tool") as worker:
                output = await worker.call(seed, "tool", call.name, call.arguments)
        except CallFailed as failure:
            self.errors += 1
            output = f"Error: {failure}"
        return {"role": "tool", "name": call.name, "content": output}

    async def _ask_environment(self, *request: str) -> Any:
        assert self._world
        try:
            if not self._environment:
                self._environment = await self._held.enter_async_context(
                    self._world.workers.take("environment")
                )
                await self._environment.call(next(self._seeds), "begin", self._prompt.problem)
            return await self._environment.call(next(self._seeds), *request)
        except CallFailed as failure:
            self._failure = Verdict(0.0, failure.status, f"the environment: {failure}")
            return None
