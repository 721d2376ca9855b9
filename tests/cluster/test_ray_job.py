"""`ray job submit` to a cluster of two hosts that is started as the KubeRay manifest's would be."""

import secrets
from importlib import resources

import pytest
import yaml

from pepo_rl.runs.folder import RunFolder
from pepo_workers.cluster.environment import scratch_folder
from tests.cluster.hosts import hosts, wait_for
from tests.reference import assert_matches_plain_torch, sampling_error, saved_rows

pytestmark = pytest.mark.cluster


def start_ray(nodes, scratch):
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
        options = [f"--node-ip-address={node.ip}", f"--temp-dir={scratch / node.name}", "--num-cpus=1"]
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
