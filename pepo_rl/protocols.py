"""What the trainer needs of the pools. `pepo_workers` provides them, on Ray or inline."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from pepo_rl.records import Completion, Floats, Ids, MicroBatch, PackedRow, Request, Scorer, Sums, Usage


class Engines(Protocol):
    def submit(self, requests: Sequence[Request]) -> list[Future[tuple[Completion, ...]]]:
        """Starts the requests in order, and returns at once."""

    def score(self, prompt_ids: Ids, response_ids: Ids) -> list[Floats]:
        """Each engine's logprobs of the response, at temperature 1."""

    def abandon(self) -> None:
        """Drops what is being generated."""


class Learners(Protocol):
    ranks: int
    peak_flops: float  # measured, over all ranks

    def score(
        self, rounds: Sequence[Sequence[PackedRow]], temperature: float, scorer: Scorer = "policy"
    ) -> list[list[Floats]]:
        """The logprobs of each row's response tokens. A round holds one row per rank."""

    def accumulate(self, rounds: Sequence[Sequence[MicroBatch]]) -> Sums:
        """Adds the gradient of the summed loss."""

    def apply(self, denominator: int, decay: float = 1.0) -> tuple[float, float]:
        """Updates with gradient / N, at the rate × decay. Returns the unclipped norm, and the rate."""

    def save(self, folder: Path) -> None:
        """Copies master weights and optimizer state, and begins to write them."""

    def saved(self) -> dict[str, str] | None:
        """Waits for `save`'s files. Returns their checksums, or None if a learner was lost."""

    def restore(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None:
        """Writes the policy's weights as a Hugging Face model holds them."""

    def export_adapter(self, folder: Path) -> None: ...

    def close(self) -> None:
        """From now on, `saved` does not wait for a learner that is stuck."""


class Pools(Protocol):
    shared: bool  # the pools take turns on the same devices

    @property
    def engines(self) -> Engines: ...

    @property
    def learners(self) -> Learners: ...

    def learners_turn(self) -> None:
        """Hands shared devices to the learners, which need them to train and to save."""

    def engines_turn(self) -> None:
        """Hands them back, as a sync does too."""

    def retire_engines(self, failure: Exception) -> bool:
        """Frees the devices so that the learners can save. Returns False if the learners failed."""

    def sync(self, version: int) -> None:
        """Gives every engine the learners' weights, and verifies that."""

    def usage(self) -> Usage:
        """What the pools have done since the last call."""
