"""A real Slurm of two nodes on this machine's loopback, with a configuration, a munge key and ports of its own."""

import contextlib
import getpass
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from system_programs import SLURM_PATH, require

from gpuconform.core.files import write_bytes

NODES = ("n1", "n2")
# Slurm listens on the address of the machine's name, which need not be a loopback address.
AS_LOCALHOST = ("env", "LD_PRELOAD=libnss_wrapper.so", "NSS_WRAPPER_HOSTNAME=localhost")
CONFIGURATION = """
ClusterName=gpuconform
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
KillWait=1
Epilog={folder}/epilog
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=1000 Gres=gpu:2
NodeName=n2 NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1 RealMemory=1000
PartitionName=screen Nodes=n[1-2] Default=YES
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        ours = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": SLURM_PATH, "PYTHONPATH": str(Path(__file__).parent)}
        theirs = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.environment = theirs | ours | {"OMP_NUM_THREADS": "1"}

    def call(self, *command):
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=60)
        return done.stdout.strip() if done.returncode == 0 else f"failed: {done.stderr}"

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            logs = (f"{log.name}:\n{log.read_text()[-2000:]}" for log in self.folder.glob("*.log"))
            assert time.monotonic() < deadline, "\n".join(logs)
            time.sleep(0.1)

    def jobs(self):
        return sorted(self.call("squeue", "--noheader", "--format=%T %j").splitlines())

    def is_idle(self):
        return self.call("sinfo", "--noheader", "--Node", "--format=%T").split() == ["idle"] * len(NODES)

    def start(self, *arguments, cwd, python=sys.executable, **environment):
        """Start `gpuconform fleet run`, whose jobs use the same Python."""
        command = [python, "-m", "gpuconform", "fleet", "run", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=self.environment | environment, cwd=cwd, **pipes)

    def set_epilog(self, script="#!/bin/sh\n"):
        write_bytes(self.folder / "epilog", script.encode(), mode=0o755)

    def cancel_all(self):
        self.call("scancel", "--partition=screen")
        self.wait_until(lambda: not self.jobs())

    @contextlib.contextmanager
    def daemon(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            # It ends with this process, however that ends.
            tied = ["setpriv", "--pdeathsig=TERM", *AS_LOCALHOST, *command]
            process = subprocess.Popen(tied, env=self.environment, stdout=log, stderr=log, start_new_session=True)
        try:
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()
            process.wait()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="session")
def slurm():
    require("Slurm")
    with contextlib.ExitStack() as stack:
        # The path must be short, since it holds sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        cluster = Cluster(folder)
        cluster.set_epilog()
        settings = CONFIGURATION.format(ports=free_ports(3), user=getpass.getuser(), folder=folder)
        (folder / "slurm.conf").write_text(settings)
        # Slurm wants a device file for each GPU, and never opens it.
        (folder / "gres.conf").write_text("NodeName=n1 Name=gpu File=/dev/null\nNodeName=n1 Name=gpu File=/dev/zero\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(cluster.daemon("munged", "munged", "-F", f"--socket={folder}/munge.socket", *files))
        cluster.wait_until((folder / "munge.socket").exists)
        stack.enter_context(cluster.daemon("slurmctld", "slurmctld", "-D"))
        cluster.wait_until((folder / "state" / "clustername").exists)
        for node in NODES:
            stack.enter_context(cluster.daemon(node, "slurmd", "-D", "-N", node))
        cluster.wait_until(cluster.is_idle)
        yield cluster


@pytest.fixture
def cluster(slurm):
    slurm.wait_until(slurm.is_idle)
    yield slurm
    slurm.set_epilog()
    slurm.cancel_all()
