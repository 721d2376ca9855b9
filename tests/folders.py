"""A run folder's files as a user reads them, with no migration."""

import json


def run_json(folder):
    return json.loads(folder.run_file.read_text())


def score_lines(folder):
    lines = folder.scores_file.read_text().splitlines() if folder.scores_file.exists() else []
    return list(map(json.loads, lines))
