"""The parts of `scontrol` that jobs use to find their nodes, and to be requeued."""

from __future__ import annotations

import os
import sys

from distlab.probe import channel
from distlab.probe.slurm import hostlist
from distlab.probe.slurm.unsupported import refuse
from distlab.protocol.reports import REQUEUE_DISABLED, REQUEUED, RequeueTunnel


def main() -> None:
    words = [word for word in sys.argv[1:] if word not in ("-o", "--oneliner", "-d", "--details", "-Q", "--quiet")]
    entity, _, inline = words[1].partition("=") if len(words) > 1 and words[0] == "show" else ("", "", "")
    entity, given = entity.lower(), inline or ",".join(words[2:])
    try:
        if len(entity) >= 5 and "hostnames".startswith(entity):
            print(*_hosts(given), sep="\n")
        elif entity in ("hostlist", "hostlistsorted"):
            hosts = _hosts(given)
            print(hostlist.compress(hosts if entity == "hostlist" else sorted(hosts, key=lambda x: (len(x), x))))
        elif entity in ("node", "nodes"):
            for host in _hosts(given):
                print(f"NodeName={host} NodeAddr={_address(host)} NodeHostName={host} State=ALLOCATED")
        elif entity in ("job", "jobs", "jobid"):
            print(_job())
        elif words[:1] == ["requeue"]:
            _requeue(words[1:])
        else:
            refuse(f"`{' '.join(['scontrol', *words[:2]])}`")
    except ValueError as error:
        sys.exit(f"scontrol: error: {error}")


def _requeue(words: list[str]) -> None:
    own = os.environ.get("SLURM_JOB_ID")
    # A task of an array is named as in 1001_0.
    if own not in [word.rpartition("=")[2].partition("_")[0] for word in words]:
        raise ValueError("Invalid job id specified")
    answer = channel.open_tunnel(RequeueTunnel()).recv(1)
    if answer == REQUEUE_DISABLED:
        raise ValueError(f"Requested operation is presently disabled for job {own}")
    if answer != REQUEUED:
        refuse("`scontrol requeue` outside the grace of the fault `preempt`")


def _hosts(given: str) -> list[str]:
    if not (hosts := hostlist.expand(given or os.environ.get("SLURM_JOB_NODELIST", ""))):
        raise ValueError("host list is empty")
    return hosts


def _address(host: str) -> str:
    import socket

    try:
        return socket.gethostbyname(host)
    except OSError:
        raise ValueError(f"Node {host} not found") from None


def _job() -> str:
    names = {
        "JobId": "SLURM_JOB_ID",
        "JobName": "SLURM_JOB_NAME",
        "Partition": "SLURM_JOB_PARTITION",
        "NodeList": "SLURM_JOB_NODELIST",
        "NumNodes": "SLURM_JOB_NUM_NODES",
        "NumTasks": "SLURM_NTASKS",
        "WorkDir": "SLURM_SUBMIT_DIR",
        "Command": "DISTLAB_BATCH_SCRIPT",
    }
    fields = {field: os.environ[name] for field, name in names.items() if name in os.environ}
    fields |= {
        "JobState": "RUNNING",
        "Restarts": os.environ.get("SLURM_RESTART_COUNT", "0"),
        "BatchHost": _hosts("")[0],
    }
    return "\n   ".join(f"{field}={value}" for field, value in fields.items())
