"""`pepo report`: a table over runs, sweeps and evaluations."""

import argparse
from operator import attrgetter
from typing import Any

from pepo_launch.compose import METHOD_KEYS, load_config, options
from pepo_rl.evaluation.report import build_report
from pepo_rl.evaluation.results import read_results
from pepo_rl.evaluation.tables import FORMATS


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pepo report",
        description="Groups finished runs by the settings that differ, and prints their final scores as "
        "mean ± standard deviation over seeds, with each row's difference from its baseline.",
    )
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a run, or a folder with runs anywhere in it"
    )
    parser.add_argument("--format", choices=FORMATS, default="md")
    parser.add_argument(
        "--baseline",
        metavar="METHOD|key=value",
        help="what to compare with (default: grpo, or spo for single-stream methods)",
    )
    arguments = parser.parse_intermixed_args(argv)
    baseline = None
    if arguments.baseline:
        key, equals, value = arguments.baseline.partition("=")
        baseline = (key, value) if equals else ("method", key)
    results, left_out = read_results(arguments.paths)
    used = {result.settings["method"] for result in results}
    methods = {method: _set_by(method) for method in options("method") if method in used}
    print(FORMATS[arguments.format](build_report(results, left_out, methods, baseline)))
    return 0


def _set_by(method: str) -> dict[str, Any]:
    config = load_config([f"method={method}"])
    return {key: attrgetter(key)(config) for key in METHOD_KEYS}
