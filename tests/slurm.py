"""A real Slurm of two nodes, in a network namespace of its own."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

from elasticd.ctl import client
from elasticd.state import registry
from tests.harness import BIN, ROOT, Agent, need, need_program, run, wait_until

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.sock,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir=/run/spool-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName=n[1-2] NodeHostname=n[1-2] NodeAddr=127.0.0.1 Port=26821-26822 CPUs=2
PartitionName=test Nodes=ALL Default=YES State=UP
"""
_DAEMONS = """
    mount -t tmpfs tmpfs /run && ip link set lo up && ip addr add 127.0.0.2/8 dev lo &&
    mungekey -c -k /run/munge.key || exit
    munged -F -f --key-file=/run/munge.key --socket=/run/munge.sock --pid-file=/run/munge.pid \\
        --seed-file=/run/munge.seed &
    until [ -S /run/munge.sock ]; do sleep 0.05; done
    slurmctld -D & slurmd -D -N n1 & slurmd -D -N n2 & wait
"""


class Slurm(contextlib.AbstractContextManager):
    def __init__(self, directory):
        for program in ("munged", "slurmctld", "slurmd", "sbatch", "ip"):
            need_program(program)
        need(run("unshare", "--net", "--mount", "true").returncode == 0, "network namespaces")
        self.directory, config = directory, directory / "slurm.conf"
        config.write_text(
            _CONFIG.format(host=socket.gethostname().split(".")[0], directory=directory)
        )
        self._env = {"SLURM_CONF": str(config), "PATH": f"{BIN}:{os.environ['PATH']}"}
        with (directory / "slurm.log").open("w") as log:
            argv = ["unshare", "--net", "--mount", "sh", "-c", _DAEMONS]
            self.process = subprocess.Popen(
                argv, env=os.environ | self._env, stdout=log, stderr=log
            )
        wait_until(Path(f"/proc/{self.process.pid}/root/run/munge.key").exists, "munge")
        self._network = os.readlink(f"/proc/{self.process.pid}/ns/net")
        wait_until(
            lambda: self.run("sinfo", "-h", "-t", "idle", "-o", "%D").strip() == "2", "Slurm"
        )

    def run(self, *argv, **env):
        enter = ["nsenter", "--net", "--mount", f"--wdns={self.directory}", "-t", self.process.pid]
        return run(*enter, *argv, env=self._env | env).stdout

    def submit(self, example, **env):
        """Submits an example without its request for GPUs, and returns the job's id."""
        script = (ROOT / "examples" / example / "after.sbatch").read_text()
        (self.directory / "job.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", script))
        return int(self.run("sbatch", "--parsable", "--output=job.out", "job.sbatch", **env))

    def show(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", job))[1]

    def await_requeue(self, job):
        """Waits for the requeue, and skips the two minutes for which Slurm holds the job back."""
        wait_until(lambda: self.show(job, "JobState") == "PENDING", "the requeue")
        revoked = int(time.time())  # Slurm fails a job that starts again within this second
        wait_until(lambda: int(time.time()) > revoked)
        wait_until(
            lambda: (
                self.run("scontrol", "update", f"jobid={job}", "StartTime=now")
                or self.show(job, "JobState") != "PENDING"
            )
        )

    def agent(self, name):
        """Finds a node's agent in its default state directory, as elasticctl would."""

        def find():
            for state_dir in registry.list_state_dirs():
                with contextlib.suppress(client.DaemonNotRunning):
                    if client.status(state_dir)["daemon"]["node"] == name:
                        return state_dir
            return None

        return _Agent(self, name, wait_until(find, f"the agent of {name}"))

    def __exit__(self, *_):
        """Slurm's step daemons leave the process tree, but not the namespace."""

        def kill_all():
            killed = 0
            for pid in psutil.pids():
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{pid}/ns/net") == self._network:
                        os.kill(pid, signal.SIGKILL)
                        killed += 1
            return killed

        assert self._network != os.readlink("/proc/self/ns/net")
        wait_until(lambda: not kill_all(), "the end of Slurm")
        self.process.wait()


class _Agent(Agent):
    def __init__(self, slurm, name, home):
        self.process, self.name, self.home = slurm.process, name, home
        self._err = slurm.directory / "job.out"
