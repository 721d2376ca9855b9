"""Tries every task of reasoning-gym: python -m benchmarks.gym

Of each task's first problems, the task's own answer should score 1, and nonsense 0.
"""

import json
import time
from collections import Counter

import reasoning_gym

from pepo_rl.config.reward import RewardConfig
from pepo_rl.data.gym import entries
from pepo_rl.records import Problem
from pepo_rl.rewards.gym_reward import GymReward

PROBLEMS = 3


def examine(task: str, reward: GymReward) -> str:
    began = time.process_time()
    rows = list(map(json.loads, entries(task, range(PROBLEMS))))
    cost = f"{(time.process_time() - began) / PROBLEMS:.3f} s a problem"
    problems = [Problem(task, [], None, row) for row in rows]
    if any(reward("<answer>no idea</answer>", problem).score for problem in problems):
        return f"NONSENSE PAYS: {cost}"
    if any(row["answer"] is None for row in rows):
        return f"no answer to try: {cost}"
    verdicts = [reward(f"<answer>{problem.columns['answer']}</answer>", problem) for problem in problems]
    missed = [verdict for verdict in verdicts if not verdict.score]
    return f"ITS ANSWER FAILS: {missed[0]}" if missed else f"right: {cost}"


if __name__ == "__main__":
    scorer, outcomes = GymReward(RewardConfig()), Counter[str]()
    for name in sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"}):
        try:
            outcome = examine(name, scorer)
        except Exception as error:
            outcome = f"FAILED: {error!r}"
        print(f"{name}: {outcome:.200}", flush=True)
        outcomes[outcome.partition(":")[0]] += 1
    print(dict(outcomes))
