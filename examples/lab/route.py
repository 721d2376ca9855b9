"""The task: reach a goal on a 10 × 10 grid in the fewest moves, and say where you are before each."""

import re
from itertools import product

SIZE = 10
MOVES = {"north": (0, 1), "east": (1, 0), "south": (0, -1), "west": (-1, 0)}
# How often an example goes the opposite way. Problems that head north-east are easy, and south-west hard.
SLIPS = {"north": 0.0, "east": 0.05, "south": 0.25, "west": 0.55}
DECISION = re.compile(rf"(?<=go )({'|'.join(MOVES)})")  # every other token is routine
ENDING = "Done."


def problems():
    cells = list(product(range(SIZE), repeat=2))
    return [
        {"question": f"Go from {_at(start)} to {_at(goal)} in {moves} moves.", "start": start, "goal": goal}
        for start, goal in product(cells, cells)
        if 5 <= (moves := _distance(start, goal)) <= 9
    ]


def example(problem, random, slips=SLIPS):
    """A worked response. Its length does not depend on whether it is right."""
    here, goal, lines = problem["start"], problem["goal"], []
    for left in range(_distance(here, goal), 0, -1):
        legal = [move for move in MOVES if all(0 <= axis < SIZE for axis in _after(here, move))]
        move = random.choice([m for m in legal if _distance(_after(here, m), goal) < _distance(here, goal)])
        opposite = list(MOVES)[list(MOVES).index(move) - 2]
        if random.random() < slips[move] and opposite in legal:
            move = opposite
        x, y = ("low" if a < b else "high" if a > b else "right" for a, b in zip(here, goal, strict=True))
        now, so = random.choice(["Now", "Next", "Then"]), random.choice(["So", "Thus", "Hence"])
        lines.append(
            f"{now} at {_at(here)}, goal {_at(goal)}, with {left} moves left. "
            f"Here x is {x} and y is {y}. {so} go {move}.\n"
        )
        here = _after(here, move)
    return "".join(lines) + ENDING


def solved(response, problem):
    """The reward: 1 if the response ends, and its moves are a shortest route."""
    here, goal, moves = problem["start"], tuple(problem["goal"]), DECISION.findall(response)
    for move in moves:
        here = _after(here, move)
    return float(
        response.endswith(ENDING) and here == goal and len(moves) == _distance(problem["start"], goal)
    )


def _at(cell):
    return f"x {cell[0]} y {cell[1]}"


def _after(cell, move):
    return cell[0] + MOVES[move][0], cell[1] + MOVES[move][1]


def _distance(one, other):
    return abs(one[0] - other[0]) + abs(one[1] - other[1])
