"""Whole runs on Ray, started as a user starts them."""

import io
import ipaddress
import os
import re
import shutil
import signal
import string
from contextlib import redirect_stderr
from types import SimpleNamespace

import pytest

import pepo_launch
from pepo_rl.runs.checkpoints import newest_checkpoint
from pepo_rl.runs.folder import RunFolder
from pepo_workers.cluster.ray_session import ray_environment
from tests.folders import run_json, score_lines
from tests.jobs import on_cpus_or, started
from tests.reference import Replay, assert_matches_plain_torch, sampling_error, saved_rows
from tests.tiny import END, EOS, tiny_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def full_job(tiny_run, tmp_path_factory):
    on_cpus_or(4)
    settings = ["rollout.engine=vllm", "rollout.workers=2", "learner.workers=2", "learner.zero_stage=3"]
    settings += [
        "run.steps=2",
        "rollout.top_p=0.6",
        "data.eval=auto",
        "learner.max_tokens_per_micro_batch=150",
    ]
    with started(tiny_run, tmp_path_factory.mktemp("ray"), *settings, "cluster.share_devices=false") as job:
        assert job.watch(sockets=True) == 0, job.output
        yield job


@pytest.mark.vllm
class TestTwoEnginesAndTwoLearnersUnderZero3:
    def test_saved_logprobs_and_entropies_are_those_of_plain_transformers(self, full_job):
        assert sampling_error(Replay(full_job.folder).at(0), saved_rows(full_job.folder, 1), 0.9).max() < 1e-3

    def test_the_gradient_is_that_of_a_plain_unpacked_calculation(self, full_job):
        assert_matches_plain_torch(full_job.folder)

    def test_step_2_samples_from_the_updated_weights_and_not_the_old(self, full_job):
        replay, rows = Replay(full_job.folder), saved_rows(full_job.folder, 2)
        assert sampling_error(replay.at(1), rows, 0.9)[0] < 1e-3
        assert all(sampling_error(replay.at(0), [row], 0.9)[0] > 0.01 for row in rows)
        assert {row["policy_version"] for row in rows} == {1}

    def test_one_learner_resumes_it_with_the_same_prompts_and_plain_adamws_result(
        self, full_job, train, tmp_path
    ):
        shutil.copytree(full_job.folder.path, tmp_path / "run")
        settings = ["run.steps=3", "rollout.top_p=0.6", "data.eval=auto", "cluster.share_devices=null"]
        settings += ["rollout.workers=1", "learner.workers=1", "learner.zero_stage=1"]
        resumed, unbroken = train(*settings), train(*settings, name="unbroken")
        assert resumed.metrics()[:2] == full_job.folder.metrics()
        for step in (1, 2, 3):
            ours, theirs = (
                [row["problem_id"] for row in saved_rows(run, step)] for run in (resumed, unbroken)
            )
            assert ours == theirs
        assert_matches_plain_torch(resumed)

    def test_it_keeps_to_loopback(self, full_job):
        addresses = [ipaddress.ip_address(ip) for ip in full_job.listening | full_job.peers]
        assert full_job.listening and all(
            (getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses
        )
        [(home, files)] = full_job.homes.items()
        assert "ray_bootstrap_config.yaml" in files and not os.path.exists(home)

    def test_chatter_goes_to_the_logs_and_no_process_is_left(self, full_job):
        assert "INFO" not in full_job.output and "WARNING" not in full_job.output
        assert all("vllm" in (full_job.folder.logs / f"engine-{i}.log").read_text().lower() for i in (0, 1))
        assert len(full_job.processes) > 6 and not full_job.survivors()


STOPS = list(string.digits)


@pytest.fixture(scope="module")
def paper_job(workshop, tmp_path_factory):
    """The paper's recipe from Python, with the default engine and placement. Step 2 kills its engine."""
    on_cpus_or(1)
    folder = RunFolder(tmp_path_factory.mktemp("paper") / "run")
    metrics, log, killed = folder.path / "metrics.jsonl", folder.logs / "engine-0.log", folder.logs / "killed"

    def parity(response, problem):
        if metrics.exists() and metrics.read_text() and not killed.exists():
            killed.touch()
            os.kill(int(re.search(r"process (\d+) on", log.read_text())[1]), signal.SIGKILL)
        return float(sum(response.encode()) % 2)

    sums = str(workshop / "sums.jsonl")
    settings = {
        "recipe": "qwen3_1_7b",
        "model": {"path": str(workshop / "model"), "dtype": "fp32"},
        "data": {"train": sums, "eval": "auto", "eval_limit": 2},
        "reward": {"function": parity, "workers": 1},
        "rollout": {"prompts_per_step": 8, "max_new_tokens": 16, "cpu_cache_gib": 0.05, "stop": STOPS},
        "learner": {"lr": 3e-4, "eps": 1e-4, "warmup_updates": 0},  # so that stale weights would show
        "run": {"steps": 3, "dir": str(folder.path)},
        "checkpoint": {"every": 1, "keep": 3},
    }
    with redirect_stderr(io.StringIO()) as output:
        run = pepo_launch.train(settings)
    return SimpleNamespace(run=run, folder=folder, output=output.getvalue())


@pytest.mark.vllm
@pytest.mark.long
class TestThePapersRecipeFromPythonWithAKilledEngine:
    def test_it_is_colocated_on_ray_and_vllm(self, paper_job):
        settings = paper_job.folder.settings()
        assert (settings["cluster"]["mode"], settings["rollout"]["engine"]) == ("ray", "vllm")
        assert run_json(paper_job.folder)["placement"]["shared"] and "cannot pass" not in paper_job.output

    def test_the_call_returns_the_finished_run(self, paper_job):
        assert [line["step"] for line in paper_job.run.metrics] == [1, 2, 3]
        assert (paper_job.run.model / "model.safetensors").is_file()
        assert [score["step"] for score in score_lines(paper_job.folder)] == [0, 3]

    def test_the_papers_updates_are_plain_torchs(self, paper_job):
        assert min(line["updates"] for line in paper_job.run.metrics) > 1
        assert_matches_plain_torch(paper_job.folder)

    def test_the_engine_is_replaced_by_one_with_the_latest_weights(self, paper_job):
        assert paper_job.output.count("Replacing it") == 1 and "Resuming" not in paper_job.output
        replay = Replay(paper_job.folder)
        for step in (2, 3):
            rows = saved_rows(paper_job.folder, step)
            assert len(rows) == 64 and sampling_error(replay.at(step - 1), rows, 0.6).max() < 1e-3
            assert sampling_error(replay.at(0), rows, 0.6)[0] > 0.01

    def test_a_response_ends_at_its_first_stop_string(self, paper_job):
        rows, decode = saved_rows(paper_job.folder, 1), tiny_tokenizer().decode
        for row in rows:
            *earlier, last = (t in (EOS, END) or decode([t]) in STOPS for t in row["response_ids"])
            assert not any(earlier) and (row["finish_reason"] == "stop") == last
        assert 0 < sum(decode(row["response_ids"][-1:]) in STOPS for row in rows) < len(rows)


@pytest.mark.vllm
@pytest.mark.long
def test_two_engines_with_drafts_and_two_learners_take_turns_exactly(tiny_run, tmp_path):
    on_cpus_or(2)
    settings = ["rollout.engine=vllm", "rollout.workers=2", "learner.workers=2", "cluster.share_devices=true"]
    settings += ["run.steps=3", "rollout.top_p=0.6", "rollout.draft_tokens=2", "rollout.max_sequences=4"]
    with started(tiny_run, tmp_path, *settings, "rollout.vllm_args.block_size=64") as job:
        assert job.watch() == 0, job.output
    replay = assert_matches_plain_torch(job.folder)
    for step, line in enumerate(job.folder.metrics(), 1):
        assert sampling_error(replay.at(step - 1), saved_rows(job.folder, step), 0.9).max() < 1e-3
        assert 0 < line["engine_idle"] < 1 and 0 < line["learner_idle"] < 1 and 0 < line["kv_peak"] < 1
        assert line["recomputed_tokens"] == 0 and line["peak_memory_gib"] > 0.1
    assert max(line["tokens_per_pass"] for line in job.folder.metrics()) > 1
    assert run_json(job.folder)["placement"]["shared"] and "cannot pass" not in job.output


@pytest.mark.vllm
@pytest.mark.long
def test_a_tensor_parallel_engine_running_ahead_and_then_ctrl_c(tiny_run, tmp_path):
    on_cpus_or(3)
    settings = ["rollout.engine=vllm", "rollout.tensor_parallel=2", "run.max_staleness=1", "run.steps=1000"]
    with started(tiny_run, tmp_path, *settings, "checkpoint.every=0", "rollout.group_size=4") as job:
        assert job.watch(until=lambda: len(job.folder.metrics()) >= 3) is None, job.output
        os.killpg(job.driver.pid, signal.SIGINT)
        assert job.driver.wait(60) == 130 and "Traceback" not in job.output
        assert not job.survivors()
    assert run_json(job.folder)["status"] == "unfinished"
    assert sampling_error(Replay(job.folder).at(0), saved_rows(job.folder, 1), 0.9).max() < 1e-3
    metrics = job.folder.metrics()
    assert max(line["logprob_mismatch"] for line in metrics) < 1e-4
    assert max(line["staleness"] for line in metrics) == 1
    assert newest_checkpoint(job.folder).step == len(metrics)


@pytest.mark.vllm
@pytest.mark.long
def test_inline_mode_runs_vllm_with_no_ray(tiny_run, tmp_path):
    with started(tiny_run, tmp_path, "cluster.mode=inline", "rollout.engine=auto", "run.steps=2") as job:
        assert job.watch() == 0, job.output
    assert "Engine: vllm" in job.output and "INFO" not in job.output and "WARNING" not in job.output
    assert not job.homes
    replay = assert_matches_plain_torch(job.folder)
    assert sampling_error(replay.at(1), saved_rows(job.folder, 2), 0.9)[0] < 1e-3


def test_rays_settings_keep_it_from_calling_out(tmp_path):
    variables = ray_environment(tmp_path)
    assert (tmp_path / "home" / "ray_bootstrap_config.yaml").read_text().strip() == "{}"
    assert variables["HOME"] == str(tmp_path / "home") and variables["RAY_AUTH_MODE"] == "token"
    assert variables["RAY_USAGE_STATS_ENABLED"] == variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
