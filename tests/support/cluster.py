"""A private Slurm cluster of two nodes, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lmkiln.tasks.launch.supervisor import free_port
from support import needs, wait_for
from support.stack import kill_tree

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=4000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=4000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=600
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@contextmanager
def cluster():
    """Yields a function that runs one of Slurm's commands, and the environment in which they find this cluster."""
    needs(shutil.which("slurmctld") and shutil.which("munged") and os.geteuid() == 0, "needs Slurm, munge and root")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        ports = [free_port() for _ in range(3)]
        (home / "slurm.conf").write_text(
            CONFIGURATION.format(host=socket.gethostname().split(".")[0], home=home, ports=ports)
        )
        (home / "key").write_bytes(os.urandom(128))
        (home / "key").chmod(0o600)
        environment = {"SLURM_CONF": str(home / "slurm.conf")}

        def daemon(*command):
            log = stack.enter_context((home / "log").open("ab"))
            process = stack.enter_context(
                subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
            )
            stack.callback(kill_tree, process.pid)

        def slurm(*command):
            return subprocess.run(
                command, env=os.environ | environment, cwd=home, capture_output=True, text=True, check=False
            ).stdout

        own = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        daemon("munged", "--foreground", "--force", *(f"--{option}={home / name}" for option, name in own.items()))
        wait_for((home / "munge.socket").exists)
        daemon("slurmctld", "-D")
        for node in ("one", "two"):
            daemon("slurmd", "-D", "-N", node)
        wait_for(lambda: slurm("sinfo", "-h", "-p", "low", "-o", "%D %t").strip() == "2 idle", 60, every=0.2)
        try:
            yield slurm, environment
        finally:
            slurm("scancel", "--user=root")
            wait_for(lambda: not slurm("squeue", "-h"), 90, every=0.2)
