"""The options of each group, read without Hydra, NumPy or torch."""

import ast
import re
from functools import cache
from importlib import resources

CONFIGS = "pepo_launch.configs"
GROUPS = ("recipe", "method", "advantage", "credit", "reward")


@cache
def options(group: str) -> dict[str, str]:
    """Each with its meaning: a file's first comment after Hydra's own, or a credit rule's docstring."""
    if group == "credit":
        module = ast.parse((resources.files("pepo_rl.algorithm") / "credit.py").read_bytes())
        rules = (node for node in module.body if isinstance(node, ast.FunctionDef) and node.name[0] != "_")
        meanings = {rule.name: ast.get_docstring(rule) or "" for rule in rules}
        return dict(sorted(meanings.items())) | {"custom": "The function that credit.function names."}
    files = (resources.files(CONFIGS) / group).iterdir()
    names = sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))
    return {name: "".join(re.findall(r"(?m)^# (?!@)(.*)", option_text(group, name))[:1]) for name in names}


def option_text(group: str, name: str) -> str:
    return (resources.files(CONFIGS) / group / f"{name}.yaml").read_text(encoding="utf-8")
