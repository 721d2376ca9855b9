"""The CPU image, built and run by Podman on a Debian base that is made here, so no registry is needed.

It needs root, podman, runc, catatonit and debootstrap, and 8 GB of disk. Only the build has the network.
The host's PIP_CERT, and any torch wheel in its PIP_FIND_LINKS, are put in the base.
"""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from pepo_rl.runs.folder import RunFolder
from tests.folders import run_json
from tests.reference import assert_matches_plain_torch
from tests.workshop import build_workshop, tiny_words

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]
IMAGE = "pepo-rl:cpu"
SETTINGS = """
[containers]
netns = "none"
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
volumes = ["{workshop}:{workshop}:ro"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
pull_policy = "never"
tmp_dir = "{home}/state"
"""


def podman(*words, check=True):
    return subprocess.run(["podman", *map(str, words)], stdout=subprocess.PIPE, text=True, check=check)


def import_base(root):
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
    (root / "opt/host").mkdir()
    settings = "[global]\nfind-links = /opt/host\n"
    if certificates := os.environ.get("PIP_CERT"):
        shutil.copy(certificates, root / "opt/host/certificates.pem")
        settings += "cert = /opt/host/certificates.pem\n"
    for wheel in Path(os.environ.get("PIP_FIND_LINKS", root)).glob("torch-2.13.0*cp311*.whl"):
        shutil.copy(wheel, root / "opt/host")
    (root / "etc/pip.conf").write_text(settings)
    archive = shutil.make_archive(root, "tar", root)
    podman(
        "import",
        "--change",
        "ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin",
        archive,
        "docker.io/library/debian:bookworm-slim",
    )


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    """Builds the image. Every container sees this folder, which holds a tiny model and its problems."""
    if os.geteuid() or not all(map(shutil.which, ("podman", "runc", "catatonit", "debootstrap"))):
        pytest.skip("needs root, podman, runc, catatonit and debootstrap")
    home = tmp_path_factory.mktemp("podman")
    workshop = build_workshop(home / "workshop")
    subprocess.run(["chmod", "--recursive", "a+rX", workshop], check=True)
    (home / "containers.conf").write_text(SETTINGS.format(home=home, workshop=workshop))
    # Podman refuses a runroot of more than 50 characters.
    runroot = f"/run/pepo-test-{os.getpid()}"
    (home / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{home}/images"\nrunroot = "{runroot}"'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(home / "containers.conf"))
        patch.setenv("CONTAINERS_STORAGE_CONF", str(home / "storage.conf"))
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        try:
            import_base(home / "base")
            podman(
                "build",
                "--build-arg=TORCH_INDEX",
                f"--file={ROOT}/docker/cpu.Dockerfile",
                f"--tag={IMAGE}",
                ROOT,
            )
            yield workshop
        finally:
            podman("rm", "--all", "--force", check=False)
            podman("rmi", "--all", "--force", check=False)
            shutil.rmtree(runroot, ignore_errors=True)


def test_the_doctor_passes_as_the_images_user_with_no_network(workshop):
    def run(*command):
        return podman(
            "run", "--rm", "--init", "--shm-size=4g", "--security-opt=seccomp=unconfined", IMAGE, *command
        ).stdout

    assert run("id", "--user", "--name") == "pepo\n" and run("ls", "/sys/class/net") == "lo\n"
    assert "submit" in run("ray", "job", "--help")
    report = run("pepo", "doctor", "reward=code")
    assert f"PEPO_IMAGE={IMAGE}" in report and "pass sandbox" in report


def test_a_stopped_container_saves_and_another_resumes_from_its_volume(workshop):
    words = tiny_words(workshop, "runs/mine", "run.steps=40", "checkpoint.every=0", "learner.lr=1e-4")
    flags = ["--init", "--shm-size=4g", "--volume=runs:/home/pepo/runs", IMAGE, "pepo", "train", *words]
    podman("run", "--detach", "--name=first", *flags)
    run = RunFolder(
        Path(podman("volume", "inspect", "--format={{.Mountpoint}}", "runs").stdout.strip(), "mine")
    )
    while not (run.metrics_file.exists() and run.metrics()):
        assert "first" in podman("ps", "--format={{.Names}}").stdout, podman("logs", "first").stdout
        time.sleep(0.1)
    podman("stop", "--time=120", "first")
    before = run.metrics()
    assert len(before) < 40 and [path.name for path in run.checkpoints.iterdir()] == [
        f"step-{len(before):06d}"
    ]
    podman("run", "--rm", *flags)
    assert run.metrics()[: len(before)] == before and run_json(run)["status"] == "finished"
    assert_matches_plain_torch(run)


def test_the_script_repeats_a_seed_in_two_containers(workshop):
    left_out = ("run.dir", "advantage.cache_dir", "cluster.mode")
    words = [word for word in tiny_words(workshop, "", "run.steps=3") if not word.startswith(left_out)]
    done = subprocess.run(
        [ROOT / "docker/repeat.sh", "cpu", *words],
        env=os.environ | {"CONTAINER_ENGINE": "podman"},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.endswith("The weights are identical.\n")
