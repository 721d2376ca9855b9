"""Reads a source once, and leaves out what would teach or measure the wrong thing."""

import pickle
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from pepo_rl.data.columns import Messages, comparable
from pepo_rl.data.findings import Findings
from pepo_rl.data.gym import GYM, gym_version
from pepo_rl.data.problems import Entry, SourceReader
from pepo_rl.data.prompts import PromptRenderer, most_tokens, shape
from pepo_rl.data.settings import Role
from pepo_rl.data.store import ProblemStore, packed
from pepo_rl.errors import UserError
from pepo_rl.records import Problem
from pepo_rl.rewards.golds import only_matches_as_text, unreadable_gold
from pepo_rl.rewards.settings import BUILT_IN

# What is remembered of each problem. `prompt`, `question` and `content` are hashes; `tokens` is a bound.
FACTS = np.dtype(
    [
        (name, "i8")
        for name in ("slot", "part", "file", "row", "prompt", "question", "content", "tokens", "shape")
    ]
)
Facts = NDArray[np.void]
_LONGEST_PROMPT = 8 << 20  # characters. Tokenizing takes some 35 bytes of memory for each

# The wording that DAPO and verl put round a question, which must not hide its overlap with a benchmark.
_OPENING = re.compile(r"solvethefollowingmathproblemstepbystep\..{0,200}?istheanswertotheproblem\.")
_CLOSINGS = ("remembertoputyouransweron", "let'sthinkstepbystep", "pleasereasonstepbystep")
_GUESSABLE = re.compile(r"(\\text\{)?\(?((?i:yes|no|true|false)|[A-E])\)?\}?")


@dataclass
class Part:
    """One source, read."""

    reader: SourceReader
    findings: Findings
    rows: int = 0

    def report(self, kind: str, fact: np.void, cause: str = "") -> None:
        self.findings.add(kind, self.reader.origins[fact["file"]], int(fact["row"]), cause)


def vet(
    readers: list[SourceReader], role: Role, renderer: PromptRenderer | None
) -> tuple[Facts, list[Part], ProblemStore]:
    """The problems of one set, from the cache if these files were read with these settings before."""
    settings = [
        (role, reader.source, reader.spec, reader.system_prompt, reader.all_columns) for reader in readers
    ]
    gym = [gym_version() for reader in readers if reader.source.path == GYM]
    files = [file for reader in readers for file in reader.files]
    store = ProblemStore(
        lambda: _Vetting(role).entries(readers), files, repr([settings, gym]), slow=bool(gym)
    )
    facts, shapes, outcomes = store.summary
    parts = []
    for reader, (seen, findings, rows) in zip(readers, outcomes, strict=True):
        reader.seen = seen
        parts.append(Part(reader, findings, rows))
    for number, roles in enumerate(shapes if renderer else ()):
        alike = facts["shape"] == number
        try:
            facts["tokens"][alike] += renderer.overhead(roles) if renderer and alike.any() else 0
        except UserError as error:
            first = facts[alike][0]
            raise UserError(
                f"{readers[first['part']].origins[first['file']]}, row {first['row']}: {error}"
            ) from None
    return facts, parts, store


@dataclass
class _Vetting:
    """Reads the sources of one set. A prompt that several of them hold stays in the first."""

    role: Role
    _answers: dict[int, int] = field(default_factory=dict)  # by prompt
    _conflicts: set[int] = field(default_factory=set)
    _ids: set[int] = field(default_factory=set)
    _shapes: dict[tuple[str, ...], int] = field(default_factory=dict)

    def entries(self, readers: list[SourceReader]) -> Iterator[tuple[bytes, bytes]]:
        values, parts = array("q"), []
        kept = {"suspect_answers", "verbatim_golds", "guessable_answers", "overlap"}
        if self.role == "eval":
            kept.add("unreadable_golds")  # leaving such a problem out would raise a benchmark's score
        for reader in readers:
            parts.append(part := Part(reader, Findings(kept)))
            files = {file: at for at, file in enumerate(reader.origins)}
            for entry in reader:
                part.rows += 1
                if entry.problem.answer and (doubt := reader.doubt(entry)):
                    part.findings.add("suspect_answers", entry.file, entry.row, doubt)
                try:
                    if hashes := self._admit(entry, part):
                        values.extend((len(self._ids), len(parts) - 1, files[entry.file], entry.row, *hashes))
                        yield packed(self._with_own_id(entry.problem))
                except (UserError, UnicodeError, RecursionError) as error:
                    raise UserError(f"{entry.file}, row {entry.row}: {_cause(error)}") from None
        facts = np.frombuffer(values, FACTS)
        facts = facts[~np.isin(facts["prompt"], np.array(list(self._conflicts), np.int64))]
        outcomes = [(part.reader.seen, part.findings, part.rows) for part in parts]
        yield pickle.dumps((facts, list(self._shapes), outcomes)), b""

    def _admit(self, entry: Entry, part: Part) -> tuple[int, ...] | None:
        problem, reward, spec = entry.problem, part.reader.reward, part.reader.spec
        if not problem.messages:
            part.findings.add("empty_prompts", entry.file, entry.row)
            return None
        kind = spec if spec in BUILT_IN else "custom"  # the data is the same wherever the function lies
        text = "\0".join([kind, *[f"{m['role']}\0{m['content'].strip()}" for m in problem.messages]])
        if len(text) > _LONGEST_PROMPT:
            raise UserError(f"the prompt is longer than the limit of {_LONGEST_PROMPT:,} characters")
        content = _hash(f"{text}\0{problem.answer!a}\0{entry.others!a}")
        # A custom reward may read any column, so only rows that are equal throughout are the same to it.
        prompt = hash(f"{spec}\0{content}" if part.reader.all_columns else text)
        answer = hash(comparable(problem.answer)) if reward == "math" and problem.answer else 0
        if self._answers.get(prompt) == answer:
            part.findings.add("duplicates", entry.file, entry.row)
            return None
        if cause := unreadable_gold(problem, reward):
            part.findings.add("unreadable_golds", entry.file, entry.row, cause)
            if self.role == "train":
                return None
        if prompt in self._answers:
            fault = "duplicates" if prompt in self._conflicts else "conflicting_answers"
            part.findings.add(fault, entry.file, entry.row, f"{problem.answer!r}, unlike an earlier row")
            self._conflicts.add(prompt)
            return None
        self._answers[prompt] = answer
        if reward == "math" and problem.answer and not problem.answer.isdigit():
            if self.role == "train" and _GUESSABLE.fullmatch(problem.answer):
                part.findings.add("guessable_answers", entry.file, entry.row)
            if only_matches_as_text(problem.answer):
                part.findings.add("verbatim_golds", entry.file, entry.row, repr(problem.answer))
        roles = self._shapes.setdefault(shape(problem.messages), len(self._shapes))
        return prompt, _question(entry.question), content, most_tokens(problem.messages), roles

    def _with_own_id(self, problem: Problem) -> Problem:
        """Scores are grouped by id, so two problems must not share one."""
        name = problem.id
        while hash(name) in self._ids:
            name = f"{name}#{len(self._ids) + 1}"
        self._ids.add(hash(name))
        return problem if name == problem.id else replace(problem, id=name)


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _question(messages: Messages) -> int:
    """Equal for one question in any spacing, case and well-known wording."""
    text = "".join([m["content"] for m in messages if m["role"] != "system"])
    text = "".join(text.casefold().replace(" ", "").split())  # a split at every space is slow
    if opening := _OPENING.match(text):
        text = text[opening.end() :]
    for closing in _CLOSINGS:
        if (start := text.find(closing, -120)) > 0:
            text = text[:start]
    return _hash(text)


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "the prompt holds half of a surrogate pair, which is not text"
    return "the row is nested too deeply" if isinstance(error, RecursionError) else str(error)
