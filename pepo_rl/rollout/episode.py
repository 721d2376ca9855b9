"""One episode: the model speaks, the tools or the environment answer, and so on."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace

import numpy as np

from pepo_rl.model.masks import joined
from pepo_rl.records import Completion, Episode, Ids, Message, Prompt
from pepo_rl.rollout.session import Ending, Session


@dataclass
class Transcript:
    """An episode so far. Its ids are only ever appended to."""

    prompt: Prompt  # with what the environment's reset added
    room: int  # for the tokens that follow it
    turns: list[Completion] = field(default_factory=list)
    pieces: list[Ids] = field(default_factory=list)  # the turns' ids, and between them the answers'
    messages: list[Message] = field(default_factory=list)
    text: str = ""  # of the last turn
    out_of_room: bool = False
    ending: Ending = field(default_factory=Ending)

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def policy_version(self) -> int:
        return min(turn.policy_version for turn in self.turns)

    def joined(self) -> Completion:
        """The sampled tokens, as one response."""
        return replace(
            self.turns[-1],
            response_ids=np.concatenate([turn.response_ids for turn in self.turns]),
            logprobs=np.concatenate([turn.logprobs for turn in self.turns]),
            entropies=np.concatenate([turn.entropies for turn in self.turns]),
            finish_reason="length" if self.out_of_room else "stop",
            policy_version=self.policy_version,
            policy_versions=np.concatenate([turn.policy_versions for turn in self.turns]),
            mask=joined([turn.mask for turn in self.turns]),
        )

    def episode(self, session: Session) -> Episode:
        sampled = np.repeat(np.arange(len(self.pieces)) % 2 == 0, list(map(len, self.pieces)))
        ids = np.concatenate(self.pieces)
        return Episode(ids, sampled, session.calls, session.errors, self.messages, session.outcomes)


async def play(
    generate: Callable[[Transcript], Awaitable[tuple[Completion, str]]],
    session: Session,
    max_turns: int,
    max_tokens: int,
) -> Transcript:
    """With no tools and no environment the session answers nothing, so there is one turn."""
    async with aclosing(session):
        shared = len(session.prompt.ids)
        await session.begin(max_tokens)
        transcript = Transcript(session.prompt, max_tokens + shared - len(session.prompt.ids))
        for turn in range(1, max_turns + 1):
            completion, transcript.text = await generate(transcript)
            transcript.turns.append(completion)
            transcript.pieces.append(completion.response_ids)
            transcript.messages.append({"role": "assistant", "content": transcript.text})
            transcript.out_of_room = completion.finish_reason == "length"
            if transcript.out_of_room:
                break
            transcript.messages[-1], answers = await session.answer(transcript.text, last=turn == max_turns)
            if not answers:
                break
            ids = session.encode(answers, completion.response_ids, transcript.room - len(transcript))
            if ids is None:
                transcript.out_of_room = True
                break
            transcript.pieces.append(ids)
            transcript.messages += answers
        transcript.ending = await session.finish()
    return transcript
