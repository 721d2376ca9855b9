"""One verdict from those of a reward's parts."""

from collections.abc import Sequence

from pepo_rl.records import FAILED, UNGRADED, Verdict
from pepo_rl.rewards.settings import Part


def combined(parts: Sequence[Part], verdicts: Sequence[Verdict], success: Part) -> Verdict:
    """The weighted sum of those that gave a score. If one failed so has the whole, as its sum is unknown."""
    given = dict(zip(parts, verdicts, strict=True))
    scored = {part: verdict for part, verdict in given.items() if verdict.status not in UNGRADED}
    numbers = {part.name: verdict.score for part, verdict in scored.items()}
    for part, verdict in given.items():
        for name, value in verdict.parts.items():
            taken = name in numbers or any(name == other.name for other in parts)
            numbers[f"{part.name}.{name}" if taken else name] = value
    several = len(parts) > 1
    numbers = numbers if several or verdicts[0].parts else {}
    decider = success.name if several else None
    for part, verdict in given.items():
        if verdict.status in FAILED:
            return Verdict(0.0, verdict.status, f"{part.name}: " * several + verdict.detail, numbers, decider)
    if not scored:
        return Verdict(0.0, "unscored", "", numbers, decider)
    told = scored.get(success, Verdict(0.0, "ok"))
    score = sum(part.weight * verdict.score for part, verdict in scored.items())
    return Verdict(score, told.status, told.detail, numbers, decider)
