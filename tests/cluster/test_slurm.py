"""train.sbatch and sweeps, on a real Slurm."""

import os
import re
import subprocess

import pytest

from pepo_rl.runs.folder import RunFolder
from tests.cluster.hosts import wait_for
from tests.cluster.slurm import slurm
from tests.folders import run_json
from tests.reference import assert_matches_plain_torch

pytestmark = pytest.mark.cluster

# As another job on the node would. A `sleep` inherits the sockets.
TAKE_PORTS = """
import socket, subprocess
ports = [socket.create_server(("", port)) for port in (6379, 8265, 44217, 44227, 52365, *range(10001, 10010))]
quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
subprocess.Popen(["sleep", "inf"], pass_fds=[port.fileno() for port in ports], **quiet)
"""


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    with slurm(1, 2, tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def assert_resumed_and_right(job, run, output):
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), output
    assert "Resuming after step 2" in output and "Traceback" not in output
    assert [line["step"] for line in run.metrics()] == [1, 2, 3, 4]
    assert_matches_plain_torch(run)


def nothing_left(cluster):
    daemons = {"bash", "munged", "slurmctld", "slurmd", "slurmscriptd", "sleep"}

    def others():
        return [p["cmdline"] for node in cluster.nodes for p in node.described() if p["name"] not in daemons]

    return wait_for(lambda: not others(), others, 30)


def requeued(cluster, job):
    return lambda: cluster.show(job)["Restarts"] == "1"


def test_the_time_limits_warning_saves_requeues_and_resumes(one_node, tiny_run, gate, tmp_path):
    run = RunFolder(tmp_path / "my run")
    job = one_node.submit(tmp_path, ["--time=60"], tiny_run(run.path, *gate.in_grading, "cluster.mode=ray"))
    one_node.wait(job, until=gate.reached)
    one_node.run("scontrol", "update", f"job={job}", "EndTime=now+4minutes")  # the warning is then due
    one_node.wait(job, until=requeued(one_node, job))
    one_node.run("scontrol", "update", f"job={job}", "TimeLimit=60")
    gate.open()
    assert_resumed_and_right(one_node.wait(job), run, (tmp_path / "output.txt").read_text())
    assert nothing_left(one_node)


def test_a_step_that_outlasts_the_warning_is_requeued_all_the_same(one_node, tiny_run, gate, tmp_path):
    run = RunFolder(tmp_path / "run")
    job = one_node.submit(tmp_path, ["--time=60"], tiny_run(run.path, *gate.in_credit, "checkpoint.every=1"))
    one_node.wait(job, until=lambda: gate.reached() and (run.checkpoints / "step-000002").exists())
    one_node.run("scancel", "--batch", "--signal=USR1", job)
    one_node.run("scontrol", "update", f"job={job}", "EndTime=now+2")
    one_node.wait(job, until=requeued(one_node, job))
    one_node.run("scontrol", "update", f"job={job}", "TimeLimit=60")
    gate.open()
    output = (tmp_path / "output.txt").read_text
    assert_resumed_and_right(one_node.wait(job), run, output())
    assert "DUE TO TIME LIMIT" in output()


def test_a_cancelled_job_saves_and_stays_cancelled(one_node, tiny_run, gate, tmp_path):
    run = RunFolder(tmp_path / "run")
    job = one_node.submit(tmp_path, [], tiny_run(run.path, *gate.in_grading))
    one_node.wait(job, until=gate.reached)
    one_node.run("scancel", job)
    ended = one_node.wait(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0")
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-000002"]
    assert nothing_left(one_node)


def test_a_sweep_is_an_array_whose_cells_requeue_one_by_one(one_node, tiny_run, gate, tmp_path):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=main"]
    words = tiny_run(tmp_path / "sweep", *gate.in_grading, "seed=0,1", *launcher)
    runs, secret = [RunFolder(tmp_path / "sweep" / f"seed-{seed}") for seed in (0, 1)], "hf_" + "s3cret" * 5
    sweep = one_node.nodes[0].start(
        "pepo", "train", "-m", *words, cwd=tmp_path, variables={"HF_TOKEN": secret}, stderr=subprocess.PIPE
    )
    lines = [sweep.stderr.readline() for _ in runs]
    first, last = re.findall(r"is job (\d+_\d)", "".join(lines))
    one_node.wait(last, until=lambda: all(len(run.metrics()) == 2 for run in runs))
    one_node.run("scancel", "--batch", "--signal=USR2", last)
    one_node.wait(last, until=requeued(one_node, last))
    gate.open()
    assert sweep.wait() == 0, sweep.stderr.read()

    [output] = (tmp_path / "sweep" / ".submitit" / last).glob("*.err")
    assert_resumed_and_right(one_node.show(last), runs[1], output.read_text())
    assert one_node.show(first)["Restarts"] == "0" and run_json(runs[0])["status"] == "finished"
    assert sorted(os.listdir(tmp_path / "sweep")) == [".submitit", "seed-0", "seed-1"]
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]


def test_a_job_on_two_nodes_where_rays_usual_ports_are_taken(tiny_run, gate, tmp_path):
    run = RunFolder(tmp_path / "run")
    (tmp_path / "slurm").mkdir()
    with slurm(2, 1, tmp_path / "slurm") as cluster:
        for node in cluster.nodes:
            node.run("python3", "-c", TAKE_PORTS)
        job = cluster.submit(
            tmp_path, ["--nodes=2"], tiny_run(run.path, *gate.in_grading, "cluster.mode=ray")
        )
        cluster.wait(job, until=gate.reached)
        logs = [run.logs / "engine-0.log", run.logs / "learner-0.log"]
        places = [[node.name for node in cluster.nodes if node.runs(log)] for log in logs]
        assert sorted(places) == [["node0"], ["node1"]]

        processes = [process for node in cluster.nodes for process in node.described()]
        raylets = [process["environ"] for process in processes if process["name"] == "raylet"]
        [token] = {variables["RAY_AUTH_TOKEN"] for variables in raylets}
        homes = [variables["HOME"] for variables in raylets]
        assert len(set(homes)) == 2 and all("ray_bootstrap_config.yaml" in os.listdir(home) for home in homes)
        assert not any(token in word for process in processes for word in process["cmdline"])
        searched = [tmp_path, *map(os.path.dirname, homes)]
        found = subprocess.run(["grep", "-rlF", "-f", "-", *searched], input=token, text=True)
        assert found.returncode == 1

        cluster.run("scancel", "--full", "--signal=USR1", job)  # every node gets it
        cluster.wait(job, until=requeued(cluster, job))
        gate.open()
        assert_resumed_and_right(cluster.wait(job), run, (tmp_path / "output.txt").read_text())
        assert nothing_left(cluster) and not any(map(os.path.exists, homes))
