"""Everything that a run trains and evaluates on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import numpy as np

from pepo_rl.data.draws import Draws
from pepo_rl.data.problems import SourceReader
from pepo_rl.data.prompt_set import PromptSet
from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.data.selection import fitting, held_out, subset
from pepo_rl.data.settings import DataConfig, Role
from pepo_rl.data.sources import check_sources, settle
from pepo_rl.data.store import ProblemStore
from pepo_rl.data.summary import describe
from pepo_rl.data.vetting import Facts, Part, vet
from pepo_rl.errors import UserError
from pepo_rl.records import Floats, Prompt
from pepo_rl.rewards.settings import parts_of
from pepo_rl.system.terminal import printable
from pepo_rl.user_code.loading import source_digest


@dataclass(frozen=True, eq=False)
class Corpus:
    train: Sequence[Prompt]
    evals: dict[str, Sequence[Prompt]]
    notes: list[str]  # for the user, and safe to print
    counts: dict[str, Any]  # the same as data: {"train": {source: {...}}, "eval": {set: {...}}}
    fingerprint: str  # of the training problems, their order and their weights; else of the evaluation sets
    longest_prompt: int  # tokens; an upper bound
    rewards: set[str]
    source_weights: Floats  # one per training prompt; they sum to 1
    draws: Draws

    @property
    def reward_fingerprint(self) -> str:
        return " ".join(sorted(map(reward_digest, self.rewards)))

    def draw(self, step: int, count: int, refill: int = 0) -> list[Prompt]:
        """The prompts of a step, from 1. Each `refill` from 1 gives others, for dynamic sampling."""
        return [self.train[index] for index in self.draws.indices(step, count, refill)]


def reward_digest(spec: str) -> str:
    return "+".join(map(source_digest, parts_of(spec)))


def load_corpus(
    data: DataConfig, *, reward: str, renderer: PromptRenderer | None, seed: int, all_columns: bool = False
) -> Corpus:
    """`reward` is the run's: math, code or a function's name. With no renderer, lengths go unchecked."""
    check_sources(data)
    loader = _Loader(data, reward, renderer, all_columns)
    train, evals = loader.train_and_evals()
    _report_overlap(train, evals)
    return _corpus(train, evals, seed)


def load_evals(
    data: DataConfig, *, reward: str, renderer: PromptRenderer | None, seed: int, all_columns: bool = False
) -> Corpus:
    """A corpus with no training prompts. `data.train` is read only to hold problems out of it."""
    data.check()
    loader = _Loader(data, reward, renderer, all_columns)
    evals = loader.train_and_evals()[1] if data.eval == "auto" else loader.evals()
    if not evals:
        raise UserError("data.eval: there is nothing to evaluate on; name a file or a benchmark")
    some = next(iter(evals.values()))
    return _corpus(replace(some, facts=some.facts[:0], parts=[]), evals, seed)


class _Loader:
    def __init__(
        self, data: DataConfig, reward: str, renderer: PromptRenderer | None, all_columns: bool
    ) -> None:
        self.data, self.reward, self.renderer, self.all_columns = data, reward, renderer, all_columns

    def train_and_evals(self) -> tuple[PromptSet, dict[str, PromptSet]]:
        evals = self.evals()
        facts, parts, store = vet(self._readers("train"), "train", self.renderer)
        if self.data.eval == "auto" and len(facts):
            # Split before measuring lengths, or another tokenizer would be evaluated on trained problems.
            out = held_out(facts, self.data.holdout)
            if holdout := self._fit(facts[out], parts, store, self.data.eval_limit):
                evals["holdout"] = holdout
            else:
                parts[0].reader.seen.remarks.append(
                    "too few problems to hold any out, so there is no evaluation"
                )
            facts = facts[~out]
        return _filled(self._fit(facts, parts, store)), evals

    def evals(self) -> dict[str, PromptSet]:
        evals = {}
        for reader in self._readers("eval"):
            facts, parts, store = vet([reader], "eval", self.renderer)
            if parts[0].findings.counts["unreadable_golds"] >= len(facts):
                facts = facts[:0]
            evals[reader.name] = _filled(self._fit(facts, parts, store, self.data.eval_limit))
        return evals

    def _readers(self, role: Role) -> list[SourceReader]:
        sources = settle(self.data, role, self.reward)
        return [
            SourceReader(source, role, self.reward, self.data.system_prompt, self.all_columns)
            for source in sources
        ]

    def _fit(
        self, facts: Facts, parts: list[Part], store: ProblemStore, limit: int | None = None
    ) -> PromptSet:
        facts = subset(facts, limit) if limit else facts
        if self.renderer:
            facts = fitting(facts, parts, store, self.renderer, self.data.max_prompt_tokens)
        return PromptSet(facts, parts, store, self.renderer)


def _filled(prompts: PromptSet) -> PromptSet:
    for part, size in zip(prompts.parts, prompts.sizes(), strict=True):
        if not size:
            source, causes = part.reader.source, "; ".join(part.findings.lines())
            cause = causes or "each is held out, or has another answer in another source"
            raise UserError(
                f"{source.key}={source.path}: none of its {part.rows:,} rows can be used: {cause}"
            )
    return prompts


def _report_overlap(train: PromptSet, evals: dict[str, PromptSet]) -> None:
    facts = train.facts
    for name, prompts in evals.items():
        shared = np.isin(facts["question"], prompts.facts["question"])
        for fact in facts[shared]:
            train.parts[fact["part"]].report("overlap", fact, f"in {name}")
        facts = facts[~shared]


def _corpus(train: PromptSet, evals: dict[str, PromptSet], seed: int) -> Corpus:
    sets, sizes = [train, *evals.values()], train.sizes()
    weights = [part.reader.source.weight or size for part, size in zip(train.parts, sizes, strict=True)]
    weighted = any(part.reader.source.weight for part in train.parts)
    notes, counts = describe(train, evals, weights)
    joined = " ".join(prompts.fingerprint() for prompts in evals.values())
    return Corpus(
        train=train,
        evals=dict(evals),
        notes=[printable(note) for note in notes],
        counts=counts,
        fingerprint=train.fingerprint() if train else sha256(joined.encode()).hexdigest()[:16],
        longest_prompt=max(int(prompts.facts["tokens"].max(initial=0)) for prompts in sets),
        rewards={part.reader.spec for prompts in sets for part in prompts.parts},
        source_weights=np.repeat(np.divide(weights, sizes) / sum(weights), sizes) if train else np.zeros(0),
        draws=Draws(sizes, weights, seed) if weighted else Draws([len(train)], [1], seed),
    )
