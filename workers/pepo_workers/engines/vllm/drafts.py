"""Guesses each response's next tokens from its own text and its siblings', and checks the guesses.

A guess is kept only where the sampler draws that very token, so drafts change no result. Nothing here waits
for the device, and every tensor-parallel rank makes the same guesses.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

MATCH = 4  # tokens of context that are compared
SOURCES = 8  # responses that are searched: its own, and then its siblings
# Rows of logits in a pass, up to which more cost little. vLLM's CUDA graphs cover 512.
ROWS = {"cuda": 512, "cpu": 96}


def draft_schedule(draft_tokens: int, device: str) -> list[tuple[int, int, int]]:
    """Ranges of batch sizes, each with its number of drafts, which rises as the batch drains."""
    schedule, first = [], 1
    for drafts in range(draft_tokens, -1, -1):
        if (last := ROWS[device] // (drafts + 1)) >= first:
            schedule.append((first, last, drafts))
            first = last + 1
    return schedule


class Drafter:
    """Keeps the tokens of running responses, and of as many that have ended."""

    def __init__(self, max_sequences: int, max_length: int, draft_tokens: int, device: torch.device) -> None:
        self._draft_tokens, self._device = draft_tokens, device
        self._tokens = torch.zeros(2 * max_sequences + SOURCES, max_length, dtype=torch.int32, device=device)
        self._lengths = torch.zeros(len(self._tokens), dtype=torch.long, device=device)
        self._slots: OrderedDict[tuple[str, str], int] = OrderedDict()  # the last to run comes last
        self._groups: dict[str, list[int]] = {}

    def propose(
        self, responses: Sequence[tuple[str, str]], tokens: Tensor, rows: Tensor, lengths: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Call it after every pass. Returns [B, count] drafts, and how many tokens of context each rests on.

        Each response is named by its group and its own id, and is `tokens[row, :length]` with its prompt.
        """
        slots = self._record(responses, tokens, rows.long(), lengths.long().clamp(max=tokens.shape[1]))
        if not count:
            return tokens.new_zeros(len(slots), 0), lengths.new_zeros(len(slots))
        sources = [
            ([slot] + [other for other in self._groups[group] if other != slot] + SOURCES * [slot])[:SOURCES]
            for (group, _), slot in zip(responses, slots, strict=True)
        ]
        chosen = self._indices(sources)
        return continuations(self._tokens[chosen], self._lengths[chosen], count)

    def _record(
        self, responses: Sequence[tuple[str, str]], tokens: Tensor, rows: Tensor, lengths: Tensor
    ) -> list[int]:
        new = [place for place, response in enumerate(responses) if response not in self._slots]
        for response in responses:
            if response in self._slots:
                self._slots.move_to_end(response)
        for place in new:
            self._assign(responses[place])
        slots = [self._slots[response] for response in responses]
        ours = self._indices(slots)
        if new:
            fresh = self._indices(new)
            self._tokens[ours[fresh]] = tokens[rows[fresh]]
        latest = (lengths[:, None] - 1 - torch.arange(self._draft_tokens + 1, device=self._device)).clamp(0)
        self._tokens[ours[:, None], latest] = tokens[rows[:, None], latest]
        self._lengths[ours] = lengths
        return slots

    def _assign(self, response: tuple[str, str]) -> None:
        slot = len(self._slots)
        if slot == len(self._tokens):
            (group, _), slot = self._slots.popitem(last=False)
            self._groups[group].remove(slot)
            if not self._groups[group]:
                del self._groups[group]
        self._slots[response] = slot
        self._groups.setdefault(response[0], []).append(slot)

    def _indices(self, values: Sequence[int] | Sequence[list[int]]) -> Tensor:
        pinned = torch.tensor(values, pin_memory=self._device.type == "cuda")  # or the copy would wait
        return pinned.to(self._device, non_blocking=True)


def continuations(texts: Tensor, lengths: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[B, sources, L], [B, sources] → what follows the longest match of the first source's end.

    It also returns that match's length. Of equal matches, the first source's wins, and in it the latest.
    """
    batch, _, width = texts.shape
    places = torch.arange(width, device=texts.device)
    matching = places < lengths[:, :, None] - 1  # a match ends at this place, and something follows it
    matched = torch.zeros_like(texts, dtype=torch.int8)
    for back in range(MATCH):
        wanted = texts[:, 0].gather(1, (lengths[:, :1] - 1 - back).clamp(0))
        matching &= pad(texts == wanted[:, :, None], (back, 0))[:, :, :width]
        matched += matching
    longest, best = matched.flip(2).view(batch, -1).max(1)
    source, end = best // width, width - 1 - best % width
    rows = torch.arange(batch, device=texts.device)
    following = torch.minimum(end[:, None] + 1 + places[:count], lengths[rows, source][:, None] - 1).clamp(0)
    return texts[rows[:, None], source[:, None], following], longest


def verify(sampled: Tensor, fed: Tensor, edges: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """[B, width] rows of logits for each response, and whether each one's token is kept.

    Response b has the rows from `edges[b]` to `edges[b + 1]`. `fed` is the token that each row read: after a
    response's first row, a draft. A row counts if all drafts up to it are what the row before sampled.
    """
    rows = edges[:-1, None].long() + torch.arange(width, device=edges.device)
    right = rows < edges[1:, None]
    rows = rows.clamp(max=len(sampled) - 1)
    right[:, 1:] &= sampled[rows[:, :-1]] == fed[rows[:, 1:]]
    return rows, right.int().cummin(1).values.bool()
