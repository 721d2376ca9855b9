"""Hosts of a test's own: each has its own network, name and processes, and no route out. They share files."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil


def wait_for(condition, explain=lambda: "", seconds=400):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.5)
    return result


class Host:
    def __init__(self, name, ip, init):
        self.name, self.ip, self._init = name, ip, init
        self.variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def start(self, *command, cwd="/", variables=None, **options):
        enter = ["nsenter", f"--target={self._init}", "--net", "--uts", "--pid", "--mount", f"--wdns={cwd}"]
        env = self.variables | (variables or {})
        return subprocess.Popen([*enter, *map(str, command)], env=env, text=True, **options)

    def run(self, *command, **options):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        output, errors = process.communicate()
        assert process.returncode == 0, output + errors
        return output.strip()

    def processes(self):
        own, found = os.readlink(f"/proc/{self._init}/ns/pid"), []
        for process in psutil.process_iter():
            with suppress(OSError):
                found += [process] if os.readlink(f"/proc/{process.pid}/ns/pid") == own else []
        return found

    def described(self):
        """Each process's `name`, `cmdline` and `environ`."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found.append({key: getattr(process, key)() for key in ("name", "cmdline", "environ")})
        return found

    def runs(self, log):
        """Whether a process here writes its output to `log`."""
        for process in self.processes():
            with suppress(OSError):
                if log.samefile(f"/proc/{process.pid}/fd/1"):
                    return True
        return False


@contextmanager
def hosts(count, folder):
    """One host with loopback alone, or two that are joined by a cable."""
    ips = ["127.0.0.1"] if count == 1 else ["10.77.0.1", "10.77.0.2"]
    names = {f"node{number}": ip for number, ip in enumerate(ips)}
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{names[n]} {n}\n" for n in names))
    with ExitStack() as stack:
        made = []
        for name, ip in names.items():
            # This shell ends when its input closes, and the kernel then ends every process of the host.
            unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc"]
            shell = stack.enter_context(
                psutil.Popen(
                    [*unshare, "bash", "-c", "echo; read"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
                )
            )
            assert shell.stdout.readline(), "these tests need root"
            made.append(host := Host(name, ip, shell.children()[0].pid))
            host.run("hostname", name)
            host.run("mount", "--bind", folder / "hosts", "/etc/hosts")
            host.run("ip", "link", "set", "lo", "up")
            host.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo finds no IPv4
        if count == 2:
            cable = ["ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", str(made[1]._init)]
            subprocess.run(["nsenter", f"--target={made[0]._init}", "--net", *cable], check=True)
            for host in made:
                host.run("ip", "address", "add", f"{host.ip}/30", "dev", "eth0")
                host.run("ip", "link", "set", "eth0", "up")
        assert not any("default" in host.run("ip", "route") for host in made)
        yield made
