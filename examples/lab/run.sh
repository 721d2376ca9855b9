#!/bin/sh
# The whole lab, with `pepo` on the PATH. Run it again, and it resumes.
set -eu
python examples/lab/prepare.py
pepo train examples/lab/sft.yaml
pepo train -m examples/lab/rl.yaml method=grpo,pepo,entropy_adv,top_entropy seed=0,1,2,3,4 run.dir=runs/lab/methods
pepo report runs/lab/methods
pepo analyze curves runs/lab/methods --metric reward
python examples/lab/decisions.py runs/lab/methods
