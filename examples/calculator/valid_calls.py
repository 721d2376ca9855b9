"""Prints how the held-out episodes used the tool, at each evaluation of a run."""

import json
import sys
from pathlib import Path

for path in sorted(Path(sys.argv[1]).glob("eval/*/holdout.jsonl")):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    calls, errors = (sum(row[name] for row in rows) for name in ("tool_calls", "tool_errors"))
    right, calling = (sum(row[name] > 0 for row in rows) / len(rows) for name in ("score", "tool_calls"))
    print(f"{path.parent.name}: {right:.1%} right, {calling:.1%} call, {calls - errors} of {calls} valid")
