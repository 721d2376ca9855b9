#!/bin/sh
# Repeats the study of docs/study.md into runs/study, with `pepo` on the PATH. Run it again, and it resumes.
set -eu
out=runs/study/analysis
responses=runs/study-responses

pepo analyze position recipe=quickstart data.eval=word_problems data.eval_limit=18 data.instruction=null \
    rollout.max_new_tokens=384 rollout.engine=transformers cluster.mode=inline run.dir=$responses --out $out
pepo analyze difficulty $responses --out $out
pepo analyze heatmap $responses --out $out

pepo train -m sweep=study
pepo analyze curves runs/study --out $out
pepo report runs/study
