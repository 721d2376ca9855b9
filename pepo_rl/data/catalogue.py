"""The datasets that have a built-in name."""

from dataclasses import dataclass

WORD_PROBLEMS = "word_problems"


@dataclass(frozen=True)
class Builtin:
    path: str
    split: str
    prompt_column: str
    answer_column: str | None = None
    reward: str = "math"
    eval_split: str | None = None  # where evaluation has a split of its own
    config: str | None = None
    files: tuple[str, ...] = ()  # where the dataset's card does not list them
    eval_problems: int | None = None  # for `pepo plan`, which reads no data


CATALOGUE = {
    WORD_PROBLEMS: Builtin(WORD_PROBLEMS, "train", "question", "answer", eval_split="test"),
    "deepmath": Builtin("zwhe99/DeepMath-103K", "train", "question", "final_answer"),
    "dapo_math": Builtin("BytedTsinghua-SIA/DAPO-Math-17k", "train", "prompt", "reward_model.ground_truth"),
    "math500": Builtin("HuggingFaceH4/MATH-500", "test", "problem", "answer", eval_problems=500),
    "aime24": Builtin("HuggingFaceH4/aime_2024", "train", "problem", "answer", eval_problems=30),
    "aime25": Builtin("math-ai/aime25", "test", "problem", "answer", eval_problems=30),
    "amc": Builtin("AI-MO/aimo-validation-amc", "train", "problem", "answer", eval_problems=83),
    "gsm8k": Builtin(
        "openai/gsm8k", "train", "question", "answer", eval_split="test", config="main", eval_problems=1319
    ),
    "kodcode": Builtin("KodCode/KodCode-Light-RL-10K", "train", "question", reward="code"),
    # Its releases are defined by a loading script, which current `datasets` refuses to run.
    "livecodebench": Builtin(
        "livecodebench/code_generation_lite",
        "test",
        "question_content",
        reward="code",
        config="release_v6",
        files=("test.jsonl", *(f"test{release}.jsonl" for release in range(2, 7))),
        eval_problems=1055,
    ),
}
