"""Accuracies in percent as Kim and Kwak published them (arXiv 2609.39402). None was measured here."""

from pathlib import PurePath

BENCHMARKS = ("math500", "aime24", "aime25", "amc")
MEAN = "Mean"
UNTRAINED = "untrained"

_RECIPE_MODELS = {
    "qwen3_1_7b": "Qwen3-1.7B",
    "single_gpu": "Qwen3-1.7B",
    "qwen3_4b": "Qwen3-4B",
    "single_stream": "Qwen3-4B",
    "livecodebench": "Qwen3-4B",
    "llama3_2_3b": "Llama-3.2-3B-Instruct",
}
_BY_BENCHMARK = {
    ("Qwen3-1.7B", UNTRAINED): (75.53, 14.02, 17.58, 45.21),
    ("Qwen3-1.7B", "grpo"): (80.27, 16.58, 18.65, 50.28),
    ("Qwen3-1.7B", "top_proximal"): (82.27, 22.01, 20.69, 53.36),
    ("Qwen3-1.7B", "pepo"): (82.67, 21.74, 22.43, 55.26),
    ("Qwen3-4B", UNTRAINED): (79.80, 25.62, 20.14, 55.39),
    ("Qwen3-4B", "pepo"): (91.40, 39.24, 31.81, 69.58),
    ("Qwen3-4B", "spo"): (90.60, 35.70, 31.39, 70.81),
    ("Qwen3-4B", "pespo"): (90.67, 41.74, 31.60, 71.71),
    ("Llama-3.2-3B-Instruct", UNTRAINED): (45.93, 5.69, 0.62, 21.49),
}
_MEANS = {
    "Qwen3-1.7B": {
        UNTRAINED: 38.09,
        "grpo": 41.45,
        "entropy_adv": 43.71,
        "top_entropy": 43.67,
        "top_proximal": 44.58,
        "pepo": 45.53,
    },
    "Qwen3-4B": {
        UNTRAINED: 45.24,
        "grpo": 50.15,
        "entropy_adv": 54.91,
        "top_entropy": 55.74,
        "top_proximal": 56.87,
        "pepo_all": 57.53,
        "pepo": 58.01,
        "spo": 57.13,
        "spo_entropy_adv": 54.65,
        "spo_top_entropy": 55.99,
        "pespo": 58.93,
    },
    "Llama-3.2-3B-Instruct": {
        UNTRAINED: 18.43,
        "grpo": 19.31,
        "entropy_adv": 20.02,
        "top_entropy": 19.83,
        "pepo": 21.00,
    },
}
_LIVECODEBENCH = {
    ("Qwen3-4B", "grpo"): 31.75,
    ("Qwen3-4B", "top_entropy"): 41.04,
    ("Qwen3-4B", "pepo"): 46.35,
}


def papers_model(recipe: str, path: str) -> str | None:
    """The paper's model of this name, or else the recipe's."""
    name = PurePath(path).name
    return name if name in _MEANS else _RECIPE_MODELS.get(recipe)


def papers_scores(recipe: str, model: str, method: str) -> dict[str, float]:
    """By benchmark, and `MEAN`; only those that are known. `method` may be `UNTRAINED`."""
    if recipe == "livecodebench" and method != UNTRAINED:  # these runs trained on other data
        return {"livecodebench": _LIVECODEBENCH[model, method]} if (model, method) in _LIVECODEBENCH else {}
    scores = dict(zip(BENCHMARKS, _BY_BENCHMARK.get((model, method), ()), strict=False))
    return scores | ({MEAN: _MEANS[model][method]} if method in _MEANS[model] else {})
