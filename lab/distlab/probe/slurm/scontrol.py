"""`scontrol`. It answers questions about hosts itself, and leaves those about jobs to the lab."""

from __future__ import annotations

import os
import sys

from distlab.probe import channel
from distlab.probe.slurm import hostlist
from distlab.probe.slurm.client import call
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
        elif words[:1] != ["requeue"] or not _requeue_in_a_grace(words[1:]):
            call("scontrol", sys.argv[1:])
    except ValueError as error:
        sys.exit(f"scontrol: error: {error}")


def _requeue_in_a_grace(words: list[str]) -> bool:
    """False unless the job names itself while it is being preempted."""
    own = os.environ.get("SLURM_JOB_ID")
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    names = {own, array, f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"}
    if not any(word.rpartition("=")[2] in names for word in words):
        return False
    answer = channel.open_tunnel(RequeueTunnel()).recv(1)
    if answer == REQUEUE_DISABLED:
        raise ValueError(f"Requested operation is presently disabled for job {own}")
    return answer == REQUEUED


def _hosts(given: str) -> list[str]:
    if not (hosts := hostlist.expand(given or os.environ.get("SLURM_JOB_NODELIST", ""))):
        raise ValueError("host list is empty")
    return hosts


def _address(host: str) -> str:
    import socket

    try:
        return str(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        raise ValueError(f"Node {host} not found") from None
