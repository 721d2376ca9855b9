import sys

from task import brief, correct, dataset

from pepo_launch import train

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if sys.argv[2:] else 10

run = train(
    {
        "recipe": "quickstart",
        "run.dir": "runs/with_pepo",
        "model.path": model,
        "data.train": dataset,
        "data.eval": None,
        "reward.function": [correct, brief],
        "reward.weights": [1.0, 0.2],
        "rollout.prompts_per_step": 4,  # prompts
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 24,
        "learner.lr": 1e-5,
        "run.steps": steps,
        # TRL's defaults, where ours differ.
        "method": "grpo",
        "rollout.temperature": 1.0,
        "loss.clip_high": 0.2,
        "learner.schedule": "linear",
    }
)
print(len(run.metrics), "steps; the last reward was", run.metrics[-1]["reward"])
