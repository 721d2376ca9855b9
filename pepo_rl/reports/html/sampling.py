"""Chooses the runs, steps and problems whose rollouts fit in the page."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from tokenizers import Tokenizer, models

from pepo_rl.errors import UserError
from pepo_rl.reports.html.markup import embedded
from pepo_rl.reports.html.problems import groups_to_show, pack
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import groups_with_signal
from pepo_rl.runs.tokenizer import run_tokenizer

_RESPONSES_PER_STEP = 32  # fewer steps are shown, sooner than fewer responses than this in each,
_FEWEST_STEPS = 3  # but not fewer steps than this
_FIRST_PROBLEM_BYTES = 1_000_000  # a run may take this much for one problem, however small its share
_NOTES_BYTES = 10_000  # the most that a run's notes can take
_LONGEST_NOTE = 200
_DAMAGED_NAMED = 3


def sample_lines(runs: Mapping[int, tuple[RunFolder, Sequence[int]]], room: int) -> Iterator[str]:
    """Lines of `room` bytes at most, each a problem or a note. What one run leaves over goes to the next."""
    for done, (run, (folder, steps)) in enumerate(runs.items()):
        if (free := room - _NOTES_BYTES) <= 0:
            return
        for line in _run_lines(run, folder, steps, free // (len(runs) - done), free):
            room -= len(line)
            yield line


def _run_lines(run: int, folder: RunFolder, steps: Sequence[int], share: int, free: int) -> Iterator[str]:
    try:
        tokenizer = run_tokenizer(folder)
    except UserError as error:
        tokenizer = Tokenizer(models.BPE())
        yield _note(run, f"Tokens are shown by their ids: {error}")
    used = damaged = 0
    for done, step in enumerate(_spread_out(steps)):
        step_share, step_used, responses = (share - used) // (len(steps) - done), 0, 0
        try:
            signal = groups_with_signal(path := folder.rollouts_file(step))
            place = {"run": run, "step": step, "problems": len(signal)}
            for rows in groups_to_show(path, signal):
                limit = share - used if used else max(share, min(free, _FIRST_PROBLEM_BYTES))
                line = embedded(place | vars(pack(rows, tokenizer, shown := len(rows))))
                while len(line) > limit and shown > 1 and not used:  # sooner a part of a problem than none
                    line = embedded(place | vars(pack(rows, tokenizer, shown := shown // 2)))
                if len(line) > limit:
                    return
                yield line
                used, step_used, responses = used + len(line), step_used + len(line), responses + shown
                enough = responses >= _RESPONSES_PER_STEP and step_used + len(line) > step_share
                if enough or step_used + len(line) > max(step_share, share // _FEWEST_STEPS):
                    break
        # A run that resumes removes its latest files, so even a sound one may be gone by now.
        except (TypeError, ValueError) as error:
            if (damaged := damaged + 1) <= _DAMAGED_NAMED:
                others = ", and perhaps others," * (damaged == _DAMAGED_NAMED)
                yield _note(run, f"The rollouts of step {step}{others} cannot be read: {error}")


def _spread_out(steps: Sequence[int]) -> Iterator[int]:
    """The last, the first, and then the middle of each gap, so that any start of this covers the run."""
    yield from dict.fromkeys([steps[-1], steps[0]])
    gaps = deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if (middle := (low + high) // 2) > low:
            yield steps[middle]
            gaps += [(low, middle), (middle, high)]


def _note(run: int, text: str) -> str:
    return embedded({"run": run, "note": text[:_LONGEST_NOTE] + "…" * (len(text) > _LONGEST_NOTE)})
