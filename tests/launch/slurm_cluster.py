"""A real Slurm of two nodes. Each has namespaces of its own, and no route to anything but the other."""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.launchers import clean_environment, on
from tests.support.ranks import wait_until

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2
MessageTimeout=60
KillWait=90
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[0-1] CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, net, folder):
        if not all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
            pytest.skip("Slurm is not installed; `make long` gets it where apt is at hand")
        self._folder, self._daemons = folder, []
        names = "\n".join(f"{address} node{node}" for node, address in enumerate(net.addresses))
        self._nodes = [on(net, node, folder, names) for node in range(2)]
        self._variables = clean_environment(PATH=PATH, SLURM_CONF=str(folder / "slurm.conf"))

    def __enter__(self):
        folder = self._folder
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but slurmd would look for a mount
        (folder / "munge.key").write_bytes(secrets.token_bytes(64))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        try:
            self._start(0, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
            wait_until((folder / "munge.socket").exists)
            self._start(0, "slurmctld", "-D")
            for node in range(2):
                self._start(node, "slurmd", "-D")
            wait_until(lambda: self.run("sinfo", "-h", "-p", "usual", "-o", "%D %t", check=False) == "2 idle", 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def run(self, *words, check=True, cwd=None):
        """Runs one of Slurm's commands on the first node."""
        done = subprocess.run(self._on(0, *words), env=self._variables, cwd=cwd, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def _start(self, node, *words):
        """In a namespace of processes, so that its end is also that of all that it has started."""
        first = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@" & wait', "sh"]
        with (self._folder / f"{words[0]}{node}.log").open("wb") as log:
            command = self._on(node, *first, *words)
            self._daemons.append(subprocess.Popen(command, env=self._variables, stdout=log, stderr=log))

    def _on(self, node, *words):
        return [*self._nodes[node], *map(str, words)]
