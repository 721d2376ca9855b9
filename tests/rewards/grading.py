"""What the reward tests share."""

import json
import time

import numpy as np
import psutil

from pepo_rl.records import Problem, Prompt
from tests.shared_data import shared_file


def prompt(answer=None, *, reward=None, opens_reasoning=False, columns=None):
    problem = Problem("p1", [{"role": "user", "content": "How many?"}], answer, columns or {})
    return Prompt(problem, np.zeros(0, np.int32), 0, "test", reward, opens_reasoning)


def rows(name):
    return [json.loads(line) for line in shared_file(name).read_text().splitlines()]


def descendants():
    return set(psutil.Process().children(recursive=True))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # an orphan waits for init to reap it
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    """pytest's own timeout ends a wait that is in vain."""
    while not (result := condition()):
        time.sleep(0.02)
    return result
