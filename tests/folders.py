"""A run folder's files as a user reads them, with no migration."""

import json


def run_json(folder):
    return json.loads(folder.run_file.read_text())


def score_lines(folder):
    lines = folder.scores_file.read_text().splitlines() if folder.scores_file.exists() else []
    return list(map(json.loads, lines))


def score_line(step, name, accuracy, **fields):
    """A made-up line of scores.jsonl, with the fields that every release writes."""
    rest = {"problems": 1, "samples": 1, "standard_error": None, "pass_at": {}, "truncated": 0}
    rest |= {"verifier_failures": 0, "breakdown": {}}
    return {"step": step, "name": name} | rest | fields | {"accuracy": accuracy}
