"""The files in configs/, read without Hydra."""

from importlib import resources

CONFIGS = "pepo_launch.configs"
GROUPS = ("recipe", "method", "advantage", "credit", "reward")


def options(group: str) -> list[str]:
    files = (resources.files(CONFIGS) / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def option_text(group: str, name: str) -> str:
    return (resources.files(CONFIGS) / group / f"{name}.yaml").read_text(encoding="utf-8")
