"""`ray job submit` to a cluster of two hosts that is started as the KubeRay manifest's would be."""

import json
import secrets
import sys
from importlib import resources

import pytest
import yaml

from pepo_rl.runs.folder import RunFolder
from pepo_workers.cluster.environment import scratch_folder
from tests.cluster.hosts import hosts, wait_for
from tests.jobs import ROOT
from tests.reference import assert_matches_plain_torch, sampling_error, saved_rows

pytestmark = pytest.mark.cluster


def start_ray(nodes, scratch, *extra):
    files, job = yaml.safe_load_all((resources.files("pepo_launch") / "rayjob.yaml").read_text())
    [container] = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    for name, text in files["data"].items():
        (scratch / name).write_text(text)
    variables = {entry["name"]: entry["value"] for entry in container["env"] if "RAY_" in entry["name"]}
    variables |= {"HOME": str(scratch), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    assert (scratch / "ray_bootstrap_config.yaml").exists() and "://" not in variables[
        "RAY_USAGE_STATS_REPORT_URL"
    ]
    for node, role in zip(nodes, ["--head", f"--address={nodes[0].ip}:6379"], strict=True):
        node.variables |= variables
        options = [
            f"--node-ip-address={node.ip}",
            f"--temp-dir={scratch / node.name}",
            "--num-cpus=1",
            *extra,
        ]
        with (scratch / "start.log").open("a") as log:
            start = node.start(
                "ray", "start", role, *options, "--object-store-memory=200000000", stdout=log, stderr=log
            )
        assert start.wait() == 0, (scratch / "start.log").read_text()


def test_a_submitted_job_brings_its_own_reward_and_rule_and_spans_two_hosts(tiny_run, gate, tmp_path):
    run, sent, output = RunFolder(tmp_path / "run"), tmp_path / "sent", tmp_path / "output.txt"
    sent.mkdir()
    gate.file.rename(sent / "reward.py")
    (sent / "credit.py").write_text(
        "def rule(rollout, advantage):\n    return advantage * rollout.entropies\n"
    )
    own = ["reward.function=reward.py:reward", "credit=custom", "credit.function=credit.py:rule"]
    words = tiny_run(run.path, *gate.in_grading, *own, "cluster.mode=ray", "cluster.address=auto")
    with scratch_folder() as scratch, hosts(2, tmp_path) as nodes, output.open("w") as file:
        start_ray(nodes, scratch)
        submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", f"--working-dir={sent}"]
        job = nodes[0].start(*submit, "--", "pepo", "train", *words, stdout=file, stderr=file)
        wait_for(lambda: gate.reached() or job.poll() is not None, output.read_text)
        logs = [run.logs / "engine-0.log", run.logs / "learner-0.log"]
        places = [[node.name for node in nodes if node.runs(log)] for log in logs]
        assert sorted(places) == [["node0"], ["node1"]], output.read_text()
        gate.open()
        assert job.wait() == 0, output.read_text()

    replay, rows = assert_matches_plain_torch(run), saved_rows(run, 4)
    assert sampling_error(replay.at(3), rows, 0.9).max() < 1e-3
    for row in rows:
        assert row["score"] == sum(row["response"].encode()) % 2
        assert row["token_advantages"] == pytest.approx(
            [row["advantage"] * h for h in row["entropies"]], abs=1e-5
        )


def on_two_hosts(command, folder, *ray_options):
    output = folder / "output.txt"
    with scratch_folder() as scratch, hosts(2, folder) as nodes, output.open("w") as file:
        start_ray(nodes, scratch, *ray_options)
        assert nodes[0].start(*command, stdout=file, stderr=file, cwd=ROOT).wait() == 0, output.read_text()
    return output.read_text()


def test_pools_that_take_turns_on_two_hosts_hand_over_within_each(tiny_run, tmp_path):
    words = ["cluster.mode=ray", "cluster.address=auto", "cluster.share_devices=true", "run.steps=2"]
    words += ["rollout.workers=2", "learner.workers=2", "learner.zero_stage=3"]
    run = RunFolder(tmp_path / "run")
    assert "cannot pass" not in on_two_hosts(["pepo", "train", *tiny_run(run.path, *words)], tmp_path)
    places = {log.stem: log.read_text().splitlines()[0].split()[-1] for log in run.logs.glob("*-?.log")}
    assert places["engine-0"] == places["learner-0"] != places["engine-1"] == places["learner-1"]
    assert sampling_error(assert_matches_plain_torch(run).at(1), saved_rows(run, 2), 0.9).max() < 1e-3


@pytest.mark.vllm
def test_under_staleness_the_learners_get_a_whole_node_of_gpus_that_ray_is_only_told_of(workshop, tmp_path):
    words = ["cluster.address=auto", "run.max_staleness=1"]
    command = [sys.executable, "-m", "tests.seats", str(workshop / "model"), str(tmp_path), *words]
    output = on_two_hosts(command, tmp_path, "--num-gpus=2")
    seats = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    [[theirs], [ours]] = ({node for node, _ in seats[kind]} for kind in ("engine", "learner"))
    assert theirs != ours and all(sorted(gpus for _, gpus in own) == ["0", "1"] for own in seats.values())
