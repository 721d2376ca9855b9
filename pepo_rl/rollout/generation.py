"""From prompts to graded rollouts. Each group is sent for grading as soon as its episodes have ended."""

import asyncio
import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from pepo_rl.algorithm.advantage import length_penalty
from pepo_rl.algorithm.success import judged
from pepo_rl.config.schema import Config
from pepo_rl.errors import RunError
from pepo_rl.protocols import Engines
from pepo_rl.records import (
    FAILED,
    NO_REWARD,
    Completion,
    Episode,
    Ids,
    Order,
    Outcome,
    Request,
    Response,
    Rollout,
    Verdict,
)
from pepo_rl.rewards.health import failed_calls, failure_score
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.rollout.episode import Transcript, play
from pepo_rl.rollout.session import Session
from pepo_rl.rollout.turns import LaterTurns
from pepo_rl.rollout.world import World
from pepo_rl.seeds import derive_seed
from pepo_rl.system.futures import awaited, in_background

log = logging.getLogger(__name__)

Generating = Future[tuple[Completion, ...]]

_CLOSING_SECONDS = 20


class Generator:
    def __init__(
        self,
        engines: Engines,
        rewards: RewardPool,
        decode: Callable[[Ids], str],
        config: Config,
        world: World | None = None,
    ) -> None:
        """`decode` leaves out the stop token, which is trained but not graded."""
        self._engines, self._rewards, self._decode, self._config = engines, rewards, decode, config
        self._world = world
        self._keys = itertools.count()
        self._reported: set[tuple[str, str]] = set()
        self._running: set[Future[tuple[Rollout, ...]]] = set()
        self._submitting, self._closed = threading.RLock(), False

    def start(self, orders: Sequence[Order]) -> list[Future[tuple[Rollout, ...]]]:
        """A group's first turns are one request, so that they share their prompt.

        Where the environment's reset may add to the prompt, each episode asks for its own first turn.
        """
        with self._submitting:
            requests = [Request(next(self._keys), o.prompt.ids, o.seeds, o.sampling) for o in orders]
            resets = self._world and self._world.resets
            first_turns = [None] * len(orders) if resets else self._engines.submit(requests)
        episodes = sum(len(order.seeds) for order in orders)
        later = LaterTurns(self._submit, episodes, lockstep=self._config.run.deterministic)
        groups = [
            in_background(self._group(order, request, generating, later))
            for order, request, generating in zip(orders, requests, first_turns, strict=True)
        ]
        for group in groups:
            self._running.add(group)
            group.add_done_callback(self._running.discard)
        return groups

    def close(self) -> None:
        """Gives up the episodes under way. No turn reaches an engine after it."""
        self._closed = True
        for group in self._running.copy():
            group.cancel()
        if self._submitting.acquire(timeout=_CLOSING_SECONDS):
            self._submitting.release()

    def _submit(self, requests: Sequence[Request]) -> list[Generating]:
        with self._submitting:
            if self._closed:
                raise RunError("generation has ended")
            return self._engines.submit([replace(request, key=next(self._keys)) for request in requests])

    async def _group(
        self, order: Order, first: Request, generating: Generating | None, later: LaterTurns
    ) -> tuple[Rollout, ...]:
        completions = await awaited(generating) if generating else [None] * len(order.seeds)
        played = await asyncio.gather(
            *(self._episode(order, first, sample, own, later) for sample, own in enumerate(completions))
        )
        transcripts = [transcript for transcript, _ in played]
        verdicts = await self._verdicts(transcripts)
        lowest = failure_score(verdicts)
        verdicts = [replace(v, score=lowest) if v.status in FAILED else v for v in verdicts]
        group = [
            _rollout(order, sample, *own, verdict)
            for sample, (own, verdict) in enumerate(zip(played, verdicts, strict=True))
        ]
        self._report_first_failures(group)
        return judged(group)

    async def _episode(
        self, order: Order, first: Request, sample: int, first_turn: Completion | None, later: LaterTurns
    ) -> tuple[Transcript, Episode | None]:
        seed, room = order.seeds[sample], order.sampling.max_new_tokens

        async def generate(transcript: Transcript) -> tuple[Completion, str]:
            if first_turn and not transcript.turns:
                return first_turn, self._text(order.prompt.ids, first_turn.response_ids)
            ids = np.concatenate([transcript.prompt.ids, *transcript.pieces])
            request = replace(
                first,
                prompt_ids=ids,
                seeds=(derive_seed(seed, "turn", len(transcript.turns)),),
                sampling=replace(order.sampling, max_new_tokens=transcript.room - len(transcript)),
                follows=first.key,
                seen=len(ids) - len(transcript.pieces[-1]) - 1 if transcript.pieces else 0,
            )
            completion = await later.generate(request, sample)
            return completion, self._text(ids, completion.response_ids)

        session = Session(self._world, order.prompt, seed)
        with later.episode():
            transcript = await play(generate, session, self._config.rollout.max_turns, room)
        return transcript, transcript.episode(session) if self._world else None

    async def _verdicts(self, transcripts: Sequence[Transcript]) -> list[Verdict]:
        """The reward grades those that the environment has neither scored nor failed on."""
        verdicts = [own.ending.verdict and _of_environment(own.ending.verdict) for own in transcripts]
        by_prompt: dict[bytes, list[int]] = defaultdict(list)
        for place, transcript in enumerate(transcripts):
            if transcript.prompt.reward == NO_REWARD:
                verdicts[place] = verdicts[place] or Verdict(0.0, NO_REWARD)
            if not verdicts[place]:
                by_prompt[transcript.prompt.ids.tobytes()].append(place)
        grading = [
            self._rewards.grade(
                transcripts[places[0]].prompt, [self._response(transcripts[p]) for p in places]
            )
            for places in by_prompt.values()
        ]
        for places, graded in zip(by_prompt.values(), grading, strict=True):
            for place, verdict in zip(places, await awaited(graded), strict=True):
                verdicts[place] = _with_extra(verdict, transcripts[place].ending.extra_score)
        return list(filter(None, verdicts))

    def _response(self, transcript: Transcript) -> Response:
        ids = np.concatenate(transcript.pieces).tolist()
        response = Response(transcript.text, transcript.out_of_room, ids, transcript.policy_version)
        if not (world := self._world):
            return response
        whole = self._config.behaviour.whole_episodes
        return replace(
            response,
            turns=transcript.messages,
            episode_text=world.chat.plain_text(ids) if whole else transcript.text,
            with_tools=bool(world.tools) and whole,
            environment=transcript.ending.instance,
        )

    def _report_first_failures(self, group: Sequence[Rollout]) -> None:
        """Each kind of failure of each part or tool, once."""
        for rollout in group:
            for call in failed_calls([rollout]):
                if (call.part, call.status) not in self._reported:
                    self._reported.add((call.part, call.status))
                    log.warning("%s", _describe_failure(call, rollout))

    def _text(self, prompt_ids: Ids, response_ids: Ids) -> str:
        if not (prefill := self._config.data.prefill):
            return self._decode(response_ids)
        before = prompt_ids[-4:]  # by itself, a response can lose its leading space
        return prefill + self._decode(np.concatenate([before, response_ids]))[len(self._decode(before)) :]


def _describe_failure(call: Outcome, rollout: Rollout) -> str:
    where = f"on problem {rollout.problem_id}"
    if call not in rollout.outcomes:
        return f"the tool {call.part} failed {where}; further failures are only counted.\n{call.detail}"
    if call.status in FAILED:
        return (
            f"the reward failed {where} ({call.part}: {call.detail}). Such a response scores the lower of 0 "
            "and the lowest score in its group; further failures are only counted"
        )
    left_out = "the response is left out" if rollout.status == "unscored" else "the other parts are summed"
    return f"the reward {call.part} returned None {where}, so {left_out}; return 0 for a wrong answer"


def _of_environment(verdict: Verdict) -> Verdict:
    return replace(verdict, outcomes=[Outcome("environment", verdict.status, verdict.detail)])


def _with_extra(verdict: Verdict, score: float | None) -> Verdict:
    """As in TRL, the environment's get_reward is one more part, of weight 1."""
    if score is None or verdict.status in FAILED:
        return verdict
    return replace(
        verdict,
        score=verdict.score + score,
        status="ok" if verdict.status == "unscored" else verdict.status,
        parts={**verdict.parts, "environment": score},
    )


def _rollout(
    order: Order, sample: int, transcript: Transcript, episode: Episode | None, verdict: Verdict
) -> Rollout:
    penalty = length_penalty(len(transcript), order.sampling.max_new_tokens, order.length_buffer)
    return Rollout(
        **vars(transcript.joined()),
        **vars(verdict),
        prompt_ids=transcript.prompt.ids,
        problem_id=order.prompt.problem.id,
        source=order.prompt.source,
        group=order.group,
        sample=sample,
        response=transcript.text,
        reward=verdict.score + penalty,
        episode=episode,
    )
