"""A tiny model, problems and rewards, and the settings of a run on them that takes a second."""

import json

REWARDS = """
def parity(response, problem):
    return float(sum(response.encode()) % 2)

def constant(response, problem):
    return 0.3

def rarely_even(response, problem):
    return parity(response, problem) if int(problem.answer) % 16 else 0.0

def too_large(response, problem):
    return 2.0

def broken(response, problem):
    raise KeyError("no such column")
"""
LOSSES = """
def everything(
    logprobs, old_logprobs, engine_logprobs, reference_logprobs, advantages, entropies, current_entropies,
    scale,
):
    bonus = scale * current_entropies * current_entropies.mean()
    pull = 0.1 * entropies * (logprobs - reference_logprobs + engine_logprobs) ** 2
    return pull - bonus - advantages * (logprobs - old_logprobs).exp()
"""


def build_workshop(folder):
    """Fills the folder with a tiny Qwen3, 40 rows each of sums, others and chats, rewards and losses."""
    from tests.tiny import save_tiny

    save_tiny(folder / "model")
    rows = [{"question": f"What is {i} + {7 * i}?" + " Go." * (i % 5), "answer": 8 * i} for i in range(40)]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "others.jsonl").write_text((folder / "sums.jsonl").read_text().replace("What is", "Find"))
    roles = ("user", "assistant")
    chats = [
        [{"role": roles[at % 2], "content": f"{i} and {at}" * (1 + i % 3)} for at in range(2 + i % 2 * 2)]
        for i in range(40)
    ]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "losses.py").write_text(LOSSES)
    return folder


def tiny_words(workshop, folder, *extra):
    """Later words replace earlier ones."""
    given = [
        "recipe=quickstart",
        f"model.path={workshop / 'model'}",
        "model.dtype=fp32",
        f"data.train={workshop / 'sums.jsonl'}",
        "data.eval=null",
        "data.system_prompt=null",
        "reward=custom",
        f"reward.function={workshop / 'rewards.py'}:parity",
        "reward.workers=1",
        f"advantage.cache_dir={workshop / 'cache'}",
        "cluster.mode=inline",
        "rollout.engine=transformers",
        "rollout.cpu_cache_gib=0.05",
        "rollout.prompts_per_step=4",
        "rollout.max_new_tokens=20",
        "rollout.temperature=0.9",
        "learner.lr=3e-3",
        "learner.eps=1e-4",  # so that AdamW does not turn rounding noise into whole steps
        "learner.warmup_updates=0",
        "learner.updates_per_step=1",
        "credit.window=5",
        "checkpoint.every=1",
        "run.steps=1",
        f"run.dir={folder}",
        *extra,
    ]
    return list({word.partition("=")[0]: word for word in given}.values())
