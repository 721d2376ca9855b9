"""`pepo analyze` on tiny real models and runs."""

import json
import shutil
import subprocess
import sys
from statistics import fmean, stdev

import pytest
import yaml

from pepo_launch.cli import main
from pepo_rl.reports.analyses import intervention
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import read_rollouts
from pepo_workers.cluster import pools
from tests.folders import run_json, score_line, score_lines
from tests.tiny import save_tiny

SMALL = ("data.eval=auto", "data.holdout=4", "rollout.max_new_tokens=8")


def responses(folder):
    return [json.loads(line)["response"] for line in (folder / "holdout.jsonl").read_text().splitlines()]


def test_help_loads_no_torch():
    program = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    program += "from pepo_launch.cli import main; main(['analyze', '--help'])"
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "--steps" in shown and shown.endswith("False\n")


def test_a_models_responses_are_sampled_once_and_kept_from_other_settings(
    tiny_run, analyze, tmp_path, monkeypatch, capsys
):
    folder = RunFolder(tmp_path / "samples")
    words = tiny_run(folder.path, *SMALL)
    assert sum(int(row["prompts"]) for row in analyze("difficulty", *words)[:3]) == 4
    saved = [row.rollout for row in read_rollouts(folder.rollouts_file(0))]
    assert len({rollout.response_ids.tobytes() for rollout in saved}) == 4 * 8

    monkeypatch.delattr(pools, "open_engines")
    rows = analyze("heatmap", *words, "credit.window=3", "--sample", "7")
    assert [int(row["id"]) for row in rows] in [r.response_ids.tolist() for r in saved if r.sample == 7]
    assert main(["analyze", "position", *words, "seed=1"]) == 2
    assert "holds an analysis with other settings" in capsys.readouterr().err
    assert (run_json(folder)["status"], folder.settings()["seed"]) == ("finished", 0)


@pytest.mark.long
def test_the_interventions_ends_are_pepo_evals_of_each_model_and_it_resumes(
    train, analyze, tmp_path, monkeypatch
):
    run, folder = train(*SMALL, "learner.lr=0.02"), tmp_path / "intervention"
    sampler = ["eval.temperature=0.9", "eval.samples=2"]
    words = [run.checkpoints / "step-000001", *sampler, f"run.dir={folder}"]
    with monkeypatch.context() as patch:
        patch.setattr(intervention, "CONDITIONS", intervention.CONDITIONS[:4])
        early = analyze("intervention", *words)
    (folder / "eval" / "H-5" / "holdout.jsonl").unlink()
    rows = analyze("intervention", *words)
    assert rows[:4] == early and not (folder / "eval" / "H-5" / "holdout.jsonl").exists()
    assert [(row["by"], int(row["asked_percent"])) for row in rows] == list(intervention.CONDITIONS)
    for by in ("H", "e"):
        thresholds = [float(row["threshold"]) for row in rows if row["by"] == by]
        assert thresholds == sorted(set(thresholds), reverse=True)
    assert 10 < float(rows[-1]["replaced_percent"]) < 50
    (folder / "intervention.json").write_text("[{")
    assert main(["analyze", "intervention", *map(str, words)]) == 2

    assert main(["eval", f"model.path={run.path}", *sampler, f"run.dir={tmp_path / 'after'}"]) == 0
    untrained = train(*SMALL, *sampler, name="again")
    ends = [responses(folder / "eval" / name) for name in ("base-0", "checkpoint-100")]
    assert ends[0] == responses(untrained.samples(0)) != ends[1]
    assert ends[1] == responses(RunFolder(tmp_path / "after").samples(1))
    assert float(rows[0]["accuracy_percent"]) == 100 * score_lines(untrained)[0]["accuracy"]


def test_the_intervention_needs_a_base_with_the_same_vocabulary(tiny_run, tmp_path, capsys):
    other = save_tiny(tmp_path / "other", vocab_size=300)
    assert main(["analyze", "intervention", other]) == 2
    assert "name its base model" in capsys.readouterr().err
    assert main(["analyze", "intervention", other, *tiny_run(tmp_path / "run", *SMALL)]) == 2
    assert "different vocabularies" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.vllm
def test_two_vllm_engines_in_one_process_are_refused(tiny_run, workshop, tmp_path, capsys):
    words = tiny_run(tmp_path / "run", *SMALL, "rollout.engine=vllm")
    assert main(["analyze", "intervention", str(workshop / "model"), *words]) == 2
    assert "cannot share a process" in capsys.readouterr().err


@pytest.mark.vllm
@pytest.mark.cluster
def test_vllm_on_ray_splices_as_the_transformers_engine_does(train, analyze, tmp_path):
    run = train(*SMALL, "rollout.max_new_tokens=40", "rollout.cpu_cache_gib=0.2", "learner.lr=1e-4")
    plain = analyze("intervention", run.path, f"run.dir={tmp_path / 'plain'}")
    assert float(plain[-1]["changed_percent"]) > 0
    words = [run.path, "cluster.mode=ray", "rollout.engine=vllm", f"run.dir={tmp_path / 'vllm'}"]
    subprocess.run([sys.executable, "-m", "pepo_launch", "analyze", "intervention", *words], check=True)
    for by, percent in intervention.CONDITIONS:
        one, other = (responses(tmp_path / name / "eval" / f"{by}-{percent}") for name in ("plain", "vllm"))
        assert one == other


def test_curves_have_the_spread_over_seeds_of_finished_runs(train, analyze, tmp_path, capsys):
    first = train(*SMALL)
    accuracies = {"grpo": [0.1, 0.2, 0.6], "pepo": [0.5]}
    for method, finals in accuracies.items():
        for seed, final in enumerate(finals):
            run = RunFolder(tmp_path / "sweep" / f"{method}-{seed}")
            shutil.copytree(first.path, run.path, ignore=shutil.ignore_patterns("model", "checkpoints"))
            settings = first.settings() | {"method": method, "seed": seed}
            settings["credit"]["name"] = {"grpo": "uniform", "pepo": "proximal"}[method]
            run.config_file.write_text(yaml.safe_dump(settings))
            sets = {name: {"fingerprint": name} for name in ("a", "$b^^$")}
            run.run_file.write_text(json.dumps(run_json(first) | {"data": {"eval": sets}}))
            scores = [(0, "a", 0), (0, "$b^^$", 0), (1, "a", final), (1, "$b^^$", 1)]
            lines = (json.dumps(score_line(step, name, a)) for step, name, a in scores)
            run.scores_file.write_text("\n".join(lines))
    live = shutil.copytree(run.path, tmp_path / "sweep" / "live")
    (live / "run.json").write_text(json.dumps(run_json(first) | {"status": "running"}))

    rows = {(row["curve"], row["set"], row["step"]): row for row in analyze("curves", tmp_path / "sweep")}
    assert len(rows) == 2 * 3 * 2 and "live is left out" in capsys.readouterr().err
    grpo, pepo = rows["grpo", "a", "1"], rows["pepo", "Mean", "1"]
    expected = [3, fmean([10, 20, 60]), stdev([10, 20, 60])]
    assert [float(grpo[name]) for name in ("runs", "accuracy_percent", "sd")] == pytest.approx(expected)
    assert (pepo["accuracy_percent"], pepo["sd"]) == ("75", "")
    assert main(["analyze", "curves", str(live)]) == 2
    assert main(["analyze", "position", f"model.path={first.path}", f"run.dir={first.path}"]) == 2
    assert "holds a training run" in capsys.readouterr().err
