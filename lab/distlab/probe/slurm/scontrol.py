"""The parts of `scontrol` that jobs use to find their nodes."""

from __future__ import annotations

import os
import sys

from distlab.probe.slurm import hostlist
from distlab.probe.slurm.unsupported import refuse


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
        else:
            refuse(f"`{' '.join(['scontrol', *words[:2]])}`")
    except ValueError as error:
        sys.exit(f"scontrol: error: {error}")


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
    fields |= {"JobState": "RUNNING", "BatchHost": _hosts("")[0]}
    return "\n   ".join(f"{field}={value}" for field, value in fields.items())
