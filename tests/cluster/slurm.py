"""A real Slurm, from Debian's slurmctld, slurmd, slurm-client and munge, on hosts of the test's own."""

import re
import secrets
import subprocess
from contextlib import contextmanager
from importlib import resources

from tests.cluster.hosts import hosts, wait_for

SCRIPT = resources.files("pepo_launch") / "train.sbatch"


class Slurm:
    def __init__(self, nodes):
        self.nodes, self.run = nodes, nodes[0].run

    def submit(self, folder, options, words):
        return self.run("sbatch", "--parsable", "--output=output.txt", *options, SCRIPT, *words, cwd=folder)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait(self, job, until=None):
        """Until the job has left the queue; or until a condition holds, which it must before then."""

        def output():
            with open(self.show(job)["StdErr"]) as file:
                return f"{self.show(job)}\n{file.read()}"

        def left():
            return job not in self.run("squeue", "--noheader", "--array", "--format=%i").split()

        wait_for(lambda: left() or (until and until()), output)
        assert not until or until(), output()
        return self.show(job)


@contextmanager
def slurm(count, cpus, folder):
    key, socket, settings = folder / "munge.key", folder / "munge.socket", folder / "slurm.conf"
    key.write_bytes(secrets.token_bytes(64))
    key.chmod(0o600)
    with hosts(count, folder) as nodes:
        lines = [
            "ClusterName=test",
            f"SlurmctldHost=node0({nodes[0].ip})",
            "SlurmUser=root",
            f"AuthInfo=socket={socket},cred_expire=10",  # a requeued job waits for its credential to expire
            f"StateSaveLocation={folder}",
            f"SlurmdSpoolDir={folder}/%n",
            f"SlurmctldPidFile={folder}/slurmctld.pid",
            f"SlurmdPidFile={folder}/%n.pid",
            "ProctrackType=proctrack/linuxproc",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU",
            "SlurmdParameters=config_overrides",
            "SchedulerParameters=sched_interval=1,batch_sched_delay=0",
            "MessageTimeout=60",
            *(f"NodeName={node.name} NodeAddr={node.ip} CPUs={cpus}" for node in nodes),
            "PartitionName=main Nodes=ALL Default=YES",
        ]
        settings.write_text("\n".join([*lines, ""]))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        with (folder / "daemons.log").open("w") as log:
            output = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            for node in nodes:
                node.variables["SLURM_CONF"] = str(settings)
            nodes[0].start("munged", "--foreground", "--force", f"--socket={socket}", *files, **output)
            wait_for(socket.exists, (folder / "daemons.log").read_text, 60)
            nodes[0].start("slurmctld", "-D", **output)
            for node in nodes:
                node.start("slurmd", "-D", **output)
        wait_for(
            lambda: nodes[0].run("sinfo", "--noheader", "--format=%D %t") == f"{count} idle",
            (folder / "daemons.log").read_text,
            60,
        )
        yield Slurm(nodes)
