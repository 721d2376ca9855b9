"""train.sbatch, its Python and a sweep's array, with stand-ins for Slurm. tests/cluster has the real one."""

import os
import signal
import subprocess
from importlib import resources

import pytest

from pepo_launch.cli import main
from pepo_launch.jobs import process as child
from pepo_launch.settings.compose import load_config
from pepo_launch.slurm import job as slurm_job
from pepo_launch.sweeps import slurm_array
from pepo_rl.errors import RunError, UserError

SCRIPT = resources.files("pepo_launch") / "train.sbatch"
IN_A_JOB = {"SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "7"}
SLURM = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=a,b"]


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a stand-in on the PATH. Returns a function that lists the arguments of each call to it."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def make(name, body=""):
        calls = folder / f"{name}.calls"
        calls.write_text("")
        (folder / name).write_text(f"#!/bin/bash\nprintf '%s\\0' \"$@\" $'\\1' >> '{calls}'\n{body}\n")
        (folder / name).chmod(0o755)
        return lambda: [call.split("\0")[:-1] for call in calls.read_text().split("\1\0")[:-1]]

    return make


def run(script, **variables):
    command = ["bash", *map(str, script)]
    return subprocess.run(command, env=os.environ | IN_A_JOB | variables, timeout=60).returncode


@pytest.mark.parametrize(
    "status, state, requeued",
    [
        (75, "RUNNING None", True),
        (75, "COMPLETING TimeLimit", True),
        (75, "COMPLETING None", False),  # cancelled, or pre-empted and so Slurm's to requeue
        *[(status, "RUNNING None", False) for status in (0, 1, 2)],
    ],
)
def test_only_an_unfinished_job_that_nobody_ended_is_requeued(program, status, state, requeued):
    program("python3", f"exit {status}")
    program("squeue", f"echo 8 7_0 RUNNING None; echo 7 7_1 {state}")
    scontrol = program("scontrol")
    assert run([SCRIPT]) == status
    assert scontrol() == [["requeue", "7_1"]] * requeued


def test_every_node_runs_the_image_and_reads_the_heads_pipe(program, tmp_path):
    heard = tmp_path / "heard"
    program("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    apptainer = program(
        "apptainer", f'if [[ $* == *slurm.nodes ]]; then cat > {heard}; else echo "$PEPO_HEAD_IP"; fi'
    )
    words = ["data.instruction=Say '$(x)', * twice", "seed=1"]
    nodes = {"SLURM_JOB_NUM_NODES": "2", "SLURM_LAUNCH_NODE_IPADDR": "first"}
    assert run([SCRIPT, *words], PEPO_IMAGE="my image.sif", **nodes) == 0
    image = ["exec", "--nv", "--env", "PYTHONNOUSERSITE=1", "my image.sif", "python3", "-P", "-m"]
    assert sorted(apptainer()) == [
        [*image, "pepo_launch.slurm.job", *words],
        [*image, "pepo_launch.slurm.nodes"],
    ]
    assert heard.read_text() == "first\n"


@pytest.mark.parametrize(
    "saves",
    ["mkdir checkpoints/step-000002;", "echo 2 > logs/first-pass.txt;", "mkdir -p eval/step-000000;", ""],
)
@pytest.mark.parametrize("ending", ["exit 75", "kill -KILL $$"])
def test_a_job_that_saved_nothing_new_does_not_ask_to_be_requeued(monkeypatch, tmp_path, saves, ending):
    (tmp_path / "checkpoints" / "step-000001").mkdir(parents=True)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "first-pass.txt").write_text("1\n")
    save = f"cd {tmp_path}; {saves}"
    training = f"trap '{save} {ending}' USR1; kill -USR1 $PPID; for _ in $(seq 999); do sleep 0.02; done"
    monkeypatch.setattr(child, "_TRAIN", ("bash", "-c", training))
    if saves:
        assert slurm_job.run_job([f"run.dir={tmp_path}"], nodes=1) == 75
    else:
        with pytest.raises(RunError, match="does not requeue"):
            slurm_job.run_job([f"run.dir={tmp_path}"], nodes=1)


def test_a_job_that_was_killed_unasked_has_failed(monkeypatch, tmp_path):
    monkeypatch.setattr(child, "_TRAIN", ("bash", "-c", f"mkdir -p {tmp_path}/model; kill -KILL $$"))
    assert slurm_job.run_job([f"run.dir={tmp_path}"], nodes=1) == 128 + signal.SIGKILL


@pytest.mark.parametrize("words", [["cluster.mode=inline"], ["cluster.address=auto"], ["-m", *SLURM]])
def test_words_that_would_leave_nodes_idle_are_refused(words):
    with pytest.raises(UserError, match="of its own"):
        slurm_job.run_job(words, nodes=2)


@pytest.fixture
def sbatch(program, monkeypatch):
    monkeypatch.setattr(slurm_array, "_LONGEST_PAUSE", 0)
    for name in ("srun", "squeue"):
        program(name)
    return program("sbatch", "echo Submitted batch job 7")


@pytest.mark.long
def test_twelve_tasks_get_twelve_folders_and_the_same_after_a_requeue(
    sbatch, program, tiny_run, tmp_path, capsys
):
    python, folder, text = program("python3"), tmp_path / "my sweep", "Don't `stop`, $(now)\n#SBATCH -N9"
    swept = ["method=grpo,pepo", "seed=0,1,2", "credit.window=5,7", f"data.instruction={text}"]
    mail = "+hydra.launcher.additional_parameters.mail_type=END"
    setup = f"hydra.launcher.setup=['PATH={tmp_path}/bin:$PATH']"
    assert main(["train", "-m", *tiny_run(folder, *swept), *SLURM, mail, setup]) == 1  # as no task has run
    assert "12 of 12 runs failed" in capsys.readouterr().err
    [[script]] = sbatch()
    with open(script) as file:
        options = {
            line.split()[1] for line in file.read().partition("# setup")[0].splitlines() if "SBATCH" in line
        }
    assert {
        "--array=0-11%12",
        "--partition=a,b",
        "--signal=B:USR1@120",
        "--requeue",
        "--mail-type=END",
    } < options

    for restarts in "01":
        for task in range(12):
            assert run([script], SLURM_ARRAY_TASK_ID=str(task), SLURM_RESTART_COUNT=restarts) == 0
    assert python()[:12] == python()[12:]
    folders = [words[-1] for words in python()[:12]]
    assert len(set(folders)) == 12
    last = load_config(python()[11][3:])
    assert (last.method, last.seed, last.credit.window, last.data.instruction) == ("pepo", 2, 7, text)
    assert last.run.dir == str(folder / "credit.window-7_method-pepo_seed-2")


def test_cells_in_the_queue_or_finished_on_other_devices_are_not_sent_again(
    sbatch, program, train, tiny_run, tmp_path
):
    done = train("seed=0", name="sweep/seed-0")
    done.config_file.write_text(done.config_file.read_text().replace("dtype: fp32", "dtype: bf16"))
    command = ["train", "-m", *tiny_run(tmp_path / "sweep", "seed=0,1", "model.dtype=auto"), *SLURM]
    assert main(command) == 1
    [[script]] = sbatch()
    with open(script) as file:
        assert [line for line in file if "set --" in line and "seed=0" not in line and "seed=1" in line]
    program("squeue", f"mkdir {tmp_path}/asked 2>/dev/null && echo 7; true")
    assert main(command) == 1 and len(sbatch()) == 1
    assert main(command) == 1 and len(sbatch()) == 2


@pytest.mark.parametrize(
    "words, message",
    [
        (["-m", "hydra/launcher=joblib"], "is not installed"),
        (["-m", SLURM[1]], "needs hydra/launcher=submitit_slurm"),
        (["-m", SLURM[0], "hydra.launcher.partiton=a"], "partiton"),
        (["-m", SLURM[0], "hydra.launcher.nodes=two"], "hydra.launcher.nodes"),
        (["-m", SLURM[0], "hydra.sweep.dir=x"], "run.dir is the folder"),
        (["-m", *SLURM], "Slurm refused the sweep: invalid partition"),
        (SLURM, "needs `pepo train -m`"),
    ],
)
def test_a_mistake_in_the_launchers_words_is_named(
    sbatch, program, tiny_run, tmp_path, capsys, words, message
):
    program("sbatch", "echo invalid partition >&2; exit 1")
    assert main(["train", *tiny_run(tmp_path / "sweep"), *words]) == 2
    assert message in capsys.readouterr().err
