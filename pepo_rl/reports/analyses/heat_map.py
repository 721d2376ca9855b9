"""One response, with each token coloured by H and by e, both relative to the response's mean."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, TwoSlopeNorm
from matplotlib.figure import Figure

from pepo_rl.config.schema import CreditConfig
from pepo_rl.errors import UserError
from pepo_rl.model.token_text import token_texts
from pepo_rl.records import Rollout
from pepo_rl.reports.analyses import style
from pepo_rl.reports.analyses.measures import proximal, relative
from pepo_rl.reports.analyses.saved import Step, read_steps
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.tokenizer import run_tokenizer

_IDEAL_TOKENS = 250  # more than two windows, and less than a page
_COLUMNS, _LINES = 60, 60  # of each panel, on a page
_PROMPT = 220  # characters
_ADVANCE = 1233 / 2048  # the width of DejaVu Sans Mono's characters, in ems
_GAP, _MARGIN = 0.2, 0.05  # inches, as are the rest
_PANEL = (style.WIDTH - _GAP - 2 * _MARGIN) / 2
_LINE, _ABOVE, _BELOW = 0.135, 0.48, 0.55
# Light, for black text.
_COLOURS = LinearSegmentedColormap.from_list("relative", ["#8CC8EE", "white", "#F07818"])
_SCALE = ScalarMappable(TwoSlopeNorm(1, 0, 4), _COLOURS)


@dataclass(frozen=True)
class Token:
    position: int
    id: int
    text: str
    H: float
    e: float
    H_over_mean: float
    e_over_mean: float  # PEPO's weight c


@dataclass(frozen=True)
class Response:
    caption: str
    prompt: str
    tokens: list[Token]


@dataclass(frozen=True)
class _Piece:
    """A token, or as much of one as fits on its line."""

    token: Token
    text: str
    line: int
    column: int


def measure(
    folder: RunFolder, steps: Sequence[int], problem: str | None, sample: int | None, credit: CreditConfig
) -> Response:
    """From the newest of these steps that has the problem and the sample."""
    tokenizer, newest_first = run_tokenizer(folder), steps[::-1]
    for step, groups in zip(newest_first, read_steps(folder, newest_first), strict=True):
        if rollout := _choose(groups, problem, sample, credit):
            tokens = _tokens(rollout, token_texts(tokenizer, rollout.response_ids), credit)
            prompt = "".join(token_texts(tokenizer, rollout.prompt_ids))
            return Response(_caption(rollout, step), prompt, tokens)
    known = groups[-1][-1]
    raise UserError(
        "no saved response fits --problem and --sample; "
        f"one that would is --problem {shlex.quote(known.problem_id)} --sample {known.sample}"
    )


def _choose(step: Step, problem: str | None, sample: int | None, credit: CreditConfig) -> Rollout | None:
    """Of the responses that fit the request, a success if there is one, as those are what PEPO weights."""
    fitting = [
        r for group in step for r in group if problem in (None, r.problem_id) and sample in (None, r.sample)
    ]
    successes = [rollout for rollout in fitting if rollout.succeeded(credit.success_threshold)]
    return min(successes or fitting, key=lambda r: abs(len(r.entropies) - _IDEAL_TOKENS), default=None)


def _caption(rollout: Rollout, step: int) -> str:
    problem = rollout.problem_id if len(rollout.problem_id) <= 40 else f"…{rollout.problem_id[-39:]}"
    place = f"Problem {problem}, sample {rollout.sample}" + f", step {step}" * (step > 0)
    return f"{place}: {len(rollout.entropies):,} tokens, score {rollout.score:g}"


def _tokens(rollout: Rollout, texts: Sequence[str], credit: CreditConfig) -> list[Token]:
    entropies, e = rollout.entropies, proximal(rollout.entropies, credit.window, credit.tau)
    figures = (values.tolist() for values in (entropies, e, relative(entropies), relative(e)))
    rows = zip(rollout.response_ids.tolist(), texts, *figures, strict=True)
    return [Token(position, *row) for position, row in enumerate(rows)]


def draw(response: Response, window: int) -> Iterator[Figure]:
    """One figure per page, each headed by the prompt's end."""
    pieces, prompt = list(_lay_out(response.tokens)), _visible(response.prompt)
    prompt = prompt if len(prompt) <= _PROMPT else "…" + prompt[-_PROMPT:].split(" ", 1)[-1]
    pages = pieces[-1].line // _LINES + 1
    for page in range(pages):
        own = [piece for piece in pieces if piece.line // _LINES == page]
        yield _page(own, response.caption + f" (page {page + 1} of {pages})" * (pages > 1), prompt, window)


def _lay_out(tokens: Sequence[Token]) -> Iterator[_Piece]:
    line = column = 0
    texts = [_visible(token.text) for token in tokens]
    for place, token in enumerate(tokens):
        if column and column + _word_length(texts, place) > _COLUMNS:
            line, column = line + 1, 0
        for start in range(0, len(texts[place]), _COLUMNS):
            text = texts[place][start : start + _COLUMNS]
            if column + len(text) > _COLUMNS:
                line, column = line + 1, 0
            yield _Piece(token, text, line, column)
            column += len(text)
        if "\n" in token.text and not any(
            after.text.startswith("\n") for after in tokens[place + 1 : place + 2]
        ):
            line, column = line + 1, 0


def _visible(text: str) -> str:
    """A token that holds only the first bytes of a character has no text, but it has an entropy."""
    return style.drawable(text.replace("\n", "↵").replace("\t", "⇥"), style.MONOSPACE) or "·"


def _word_length(texts: Sequence[str], place: int) -> int:
    """From a token that starts a word to the word's end, so that lines break between words."""
    length = len(texts[place])
    for text in texts[place + 1 : place + 8] if texts[place].startswith(" ") else ():
        if text.startswith(" ") or "↵" in text:
            break
        length += len(text)
    return length


def _page(pieces: Sequence[_Piece], caption: str, prompt: str, window: int) -> Figure:
    first, last = pieces[0].line, pieces[-1].line
    text_height = _LINE * (last - first + 1)
    prompt_lines = textwrap.wrap(f"Prompt: {prompt}", 2 * _COLUMNS)
    height = _ABOVE + _LINE * len(prompt_lines) + text_height + _BELOW
    figure = Figure(figsize=(style.WIDTH, height))

    def box(left: float, bottom: float, width: float, tall: float) -> tuple[float, float, float, float]:
        return left / style.WIDTH, bottom / height, width / style.WIDTH, tall / height

    font = {"family": style.MONOSPACE, "size": 72 * _PANEL / _COLUMNS / _ADVANCE}
    headings = {"H_over_mean": "entropy H", "e_over_mean": f"proximal entropy e, W = {window}"}
    for side, (name, heading) in enumerate(headings.items()):
        axes = figure.add_axes(box(_MARGIN + side * (_PANEL + _GAP), _BELOW, _PANEL, text_height))
        axes.set(xlim=(0, _COLUMNS), ylim=(last + 1, first))
        axes.set_axis_off()
        axes.set_title(heading, loc="left", weight="bold", pad=4)
        colours = [_COLOURS(_SCALE.norm(getattr(piece.token, name))) for piece in pieces]
        axes.add_collection(PolyCollection(list(map(_corners, pieces)), facecolors=colours, linewidths=0))
        for piece in pieces:
            axes.text(piece.column, piece.line + 0.75, piece.text, font)
    figure.text(_MARGIN / style.WIDTH, 1 - 0.16 / height, style.drawable(caption))
    for number, line in enumerate(prompt_lines):
        figure.text(_MARGIN / style.WIDTH, 1 - (0.31 + _LINE * number) / height, line, font, color=style.GREY)
    bar = figure.add_axes(box(style.WIDTH / 2 - 1.4, 0.37, 2.8, 0.08))
    scale = figure.colorbar(_SCALE, bar, orientation="horizontal", extend="max", format="%g×")
    scale.set_ticks([0, 0.5, 1, 2, 3, 4])
    scale.set_label("relative to the response's mean", labelpad=2)
    return figure


def _corners(piece: _Piece) -> list[tuple[float, float]]:
    left, right = piece.column, piece.column + len(piece.text)
    top, bottom = piece.line + 0.05, piece.line + 0.95
    return [(left, top), (right, top), (right, bottom), (left, bottom)]
