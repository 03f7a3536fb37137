"""Why a job may have failed through no fault of its own: it wanted something that the lab did not give it."""

from __future__ import annotations

import ipaddress
import re
import shlex

from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.missing_gpu import gpu_excuse
from distlab.checks.failure.network import is_inside, is_to_blame
from distlab.history.batch_scripts import slurm_excuse
from distlab.history.history import History
from distlab.protocol.events import Dialled, LookupFailed, NotMounted

_OFFLINE_HUB = re.compile(
    r"OfflineModeIsEnabled|LocalEntryNotFoundError|HF_HUB_OFFLINE|outgoing traffic has been disabled"
    r"|couldn't connect to '?https://huggingface|Offline mode is enabled|Couldn't reach '.*' on the Hub",
    re.IGNORECASE,
)
_CACHES = {"huggingface.co": "~/.cache/huggingface", "pytorch.org": "~/.cache/torch"}
_NO_MODULE = re.compile(r"No module named '?(torch|ray|hivemind)'?$")
_STILL_TRYING_S = 15


def outside_contacts(history: History) -> list[tuple[Dialled | LookupFailed, str]]:
    """Every try at a host beyond the cluster, with its name or address."""
    dials = [(each, each.address) for each in history.of(Dialled) if not is_inside(history, each.address)]
    names = [(each, each.name) for each in history.of(LookupFailed) if "." in each.name]
    return [*names, *dials]


def excuse(failed: FailedJob) -> str | None:
    """The reason for an unknown verdict, with the flag that cures it."""
    history, first = failed.history, failed.first
    if first and first.fault is None:
        if reason := gpu_excuse(history, failed.job, first.errors):
            return reason
        if reason := slurm_excuse(history, first.process, first.errors):
            return reason
        if first.says(_OFFLINE_HUB):
            return (
                f"{first.actor} wanted the Hugging Face hub, and nodes have no internet. Download what it needs "
                "once, and pass --mount ~/.cache/huggingface"
            )
        missing = next(filter(None, map(_NO_MODULE.search, first.errors)), None)
        if missing and first.actor.role == "launcher":
            return (
                f"the launcher needs {missing[1]}, which the nodes' Python lacks; `pip install 'distlab[{missing[1]}]'`"
            )
        named = history.absolute(first.raised.filename) if first.raised and first.raised.filename else None
        for each in history.of(NotMounted):
            if each.path == named or (named is None and any(each.path in error for error in first.errors)):
                mount = each.mount if each.mount.startswith("~") and " " not in each.mount else shlex.quote(each.mount)
                return f"{first.actor} wanted {each.path}, which you have and the nodes lack; pass --mount {mount}"
    for event, host in outside_contacts(history):
        is_current = not failed.is_stuck or failed.ending.time - event.time < _STILL_TRYING_S
        if is_current and failed.ending.how != "stalled" and _is_internet(host) and is_to_blame(failed, event):
            if first is None or first.cause == "own" or any(host in error for error in first.errors):
                cache = next((path for domain, path in _CACHES.items() if host.endswith(domain)), "FOLDER")
                return (
                    f"{history.actor(event)} tried to reach {host}, and nodes have no route to the internet. Download "
                    f"what it needs once, and put it in the project or pass --mount {cache}"
                )
    return None


def _is_internet(host: str) -> bool:
    """Libraries ask cloud metadata services on their own, and get by without an answer."""
    try:
        return not ipaddress.ip_address(host).is_link_local
    except ValueError:
        return not host.endswith(".internal")
