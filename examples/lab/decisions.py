"""`python decisions.py FOLDER`: how well H and e pick out the decisions, in each run's first step."""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import route
import torch
from scipy import stats
from tokenizers import Tokenizer

from pepo_rl import proximal_entropy

MEASURES = ("AUC", "decisions in the top 20%", "decisions in the top 5%")


def decisions(ids, tokenizer):
    """Each of the task's words is one token, and a decision follows `go`."""
    words = [tokenizer.id_to_token(token).lstrip("Ġ") for token in ids]
    return np.array([word in route.MOVES and before == "go" for before, word in pairwise(["", *words])])


def measure(scores, is_decision):
    """The AUC is the chance that a decision outranks a routine token."""
    ours, others = scores[is_decision], scores[~is_decision]
    auc = stats.mannwhitneyu(ours, others).statistic / (len(ours) * len(others))
    return [auc, *((ours >= np.quantile(scores, 1 - share)).mean() for share in (0.2, 0.05))]


def interval(values):
    """The mean, ± its 95% interval."""
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.nan
    return f"{np.mean(values):.3f} ± {margin:.3f}"


def main(folder):
    steps = {}  # methods with one seed share their first step, which then counts once
    for path in sorted(Path(folder).glob("**/rollouts/step-000001.parquet")):
        rows = pq.read_table(path).to_pylist()
        steps[tuple(row["problem_id"] for row in rows)] = rows, path.parents[1] / "tokenizer/tokenizer.json"
    results, shares = {"H": [], "e": []}, []
    for rows, tokenizer_file in steps.values():
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        is_decision = np.concatenate([decisions(row["response_ids"], tokenizer) for row in rows])
        entropies = [torch.tensor(row["entropies"]) for row in rows]
        results["H"].append(measure(torch.cat(entropies).numpy(), is_decision))
        results["e"].append(measure(torch.cat(list(map(proximal_entropy, entropies))).numpy(), is_decision))
        shares.append(is_decision.mean())
    print(f"{np.mean(shares):.1%} of the tokens are decisions. Over {len(steps)} seed(s):\n")
    print(f"| Score | {' | '.join(MEASURES)} |\n|{'---|' * (1 + len(MEASURES))}")
    for name, values in results.items():
        print(f"| {name} | {' | '.join(map(interval, np.transpose(values)))} |")


if __name__ == "__main__":
    main(sys.argv[1])
