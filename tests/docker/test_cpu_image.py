"""The CPU image with no Docker engine: its Dockerfile's own steps, in a clean Debian root, as root.

It needs debootstrap and bubblewrap, 4 GB of disk and the network. TORCH_INDEX replaces that build argument,
and the host's PIP_CERT and PIP_FIND_LINKS are passed on.
"""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from string import Template

import pytest

ROOT = Path(__file__).parents[2]


class Image:
    def __init__(self, root):
        self.root, self.user, self.folder, self.arguments = root, None, "/", {}
        self.environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}

    def build(self, dockerfile):
        lines = [line for line in dockerfile.read_text().splitlines() if line and not line.startswith("#")]
        for step in "\n".join(lines).replace("\\\n", "").splitlines():
            instruction, _, rest = step.partition(" ")
            words = [
                Template(word).safe_substitute(self.arguments | self.environment)
                for word in shlex.split(rest)
            ]
            match instruction:
                case "FROM":
                    assert rest == "debian:bookworm-slim"
                    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", self.root], check=True)
                case "ARG":
                    name, _, default = words[0].partition("=")
                    self.arguments[name] = os.environ.get(name, default) if name == "TORCH_INDEX" else default
                case "ENV":
                    self.environment |= dict(word.split("=", 1) for word in words)
                case "COPY":
                    self._copy(words[0], self.root / words[1].lstrip("/"))
                case "RUN":
                    self._step(rest)
                case "USER":
                    self.user = rest.split(":")
                case "WORKDIR":
                    self.folder = rest
                case _:
                    assert instruction in ("VOLUME", "CMD") and json.loads(rest)

    def run(self, *command):
        """As the image's user, with no network."""
        user = ["setpriv", f"--reuid={self.user[0]}", f"--regid={self.user[1]}", "--clear-groups"]
        environment = self.environment | {"HOME": "/home/pepo"}
        whole = [*self._container(), "--unshare-net", *user, *command]
        return subprocess.run(whole, env=environment, stdout=subprocess.PIPE, text=True)

    def _step(self, command):
        pip = {name: os.environ[name] for name in ("PIP_CERT", "PIP_FIND_LINKS") if name in os.environ}
        mounts = ["--ro-bind", "/etc/resolv.conf", "/etc/resolv.conf"]
        for name, path in pip.items():
            if os.path.exists(path):
                mounts += ["--ro-bind", path, f"/mnt/{name}"]
                pip[name] = f"/mnt/{name}"
        environment = self.environment | self.arguments | pip
        subprocess.run([*self._container(), *mounts, "sh", "-c", command], env=environment, check=True)

    def _container(self):
        return [
            *(shutil.which("bwrap"), "--bind", self.root, "/", "--dev", "/dev", "--proc", "/proc"),
            *("--perms", "1777", "--tmpfs", "/dev/shm", "--ro-bind", "/sys", "/sys"),
            *("--ro-bind", "/etc/hosts", "/etc/hosts", "--unshare-pid", "--die-with-parent"),
            *("--cap-add", "ALL", "--chdir", self.folder),
        ]

    def _copy(self, source, target):
        admitted = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] == "!"]
        context = [path for pattern in admitted for path in ROOT.glob(pattern)]
        assert source == "." or ROOT / source in context
        for path in context if source == "." else [ROOT / source]:
            copy = target / (path.relative_to(ROOT) if source == "." else path.name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                shutil.copytree(path, copy, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(path, copy)


@pytest.mark.cluster
@pytest.mark.timeout(3600)
def test_the_steps_install_a_pepo_whose_doctor_passes_for_a_user_with_no_network(tmp_path):
    if os.geteuid() or not (shutil.which("debootstrap") and shutil.which("bwrap")):
        pytest.skip("needs root, debootstrap and bubblewrap")
    image = Image(tmp_path / "root")
    try:
        image.build(ROOT / "docker" / "cpu.Dockerfile")
        assert image.run("id", "--user", "--name").stdout == "pepo\n"
        assert image.run("touch", "runs/file", ".cache/file").returncode == 0
        assert "submit" in image.run("ray", "job", "--help").stdout
        assert image.run("python3", "-c", "import ray.dashboard.optional_deps, pepo_launch").returncode == 0
        doctor = image.run("pepo", "doctor", "reward=code")
        print(doctor.stdout)
        assert doctor.returncode == 0
        assert "PEPO_IMAGE=pepo-rl:cpu" in doctor.stdout and "pass sandbox" in doctor.stdout
    finally:
        shutil.rmtree(image.root, ignore_errors=True)
