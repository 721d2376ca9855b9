"""pepo fetch [FILE.yaml | RUN] key=value ...

Downloads the model and the data that `pepo train` needs with the same keys, so that it then starts with no
network. They go to Hugging Face's cache, which HF_HOME moves; the nodes that train must see that folder.

  pepo fetch recipe=qwen3_4b
"""

from pepo_launch.settings.command_line import CommandLine, print_settings
from pepo_launch.settings.compose import load_config
from pepo_rl.config.data import Use
from pepo_rl.data.sources import check_sources, find_files, on_hub, resolve_sources
from pepo_rl.model.files import locate_model

_ROLES: tuple[Use, ...] = ("train", "eval")


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return 0
    config = load_config((line := CommandLine(argv)).words())
    if line.only_prints:
        return print_settings(config)
    check_sources(config.data)
    locate_model(config.model.path, weights=False)  # so that a gate is named before any long download
    for role in _ROLES:
        for source in resolve_sources(config.data, role, config.reward.spec):
            files = find_files(source, role)
            state = f"{len(files)} file(s) in the cache" if on_hub(source) else "needs no download"
            print(f"{source.key}: {source.path}: {state}", flush=True)
    print(f"model.path: {config.model.path}: in {locate_model(config.model.path)}")
    return 0
