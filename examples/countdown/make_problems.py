"""python make_problems.py > problems.jsonl"""

import json
import random

random.seed(0)
for _ in range(200):
    a, b, c = random.sample(range(1, 20), 3)
    target = random.choice([a + b + c, a * b + c, abs(a + b - c), (a + b) * c])
    print(json.dumps({"nums": sorted([a, b, c]), "target": target}))
