"""Why a job may have failed through no fault of its own: it wanted something that the lab did not give it."""

from __future__ import annotations

import ipaddress
import re
import shlex

from distlab.checks.failure.batch_scripts import slurm_gap, stuck_on_slurm_gap
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.launch_gaps import launch_gap, own_host
from distlab.checks.failure.missing_gpu import gpu_gap
from distlab.checks.failure.network import is_to_blame, outside_dials
from distlab.checks.failure.pod_gaps import pod_gap
from distlab.checks.failure.until import uncounted_steps
from distlab.checks.naming_ranks import at
from distlab.history.coverage import losses
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.protocol.events import (
    Dialled,
    FaultFired,
    LabTrouble,
    LookupFailed,
    NotMounted,
    NotSimulated,
    Remark,
    UnknownVersion,
    Withheld,
)

_OFFLINE_HUB = re.compile(
    r"OfflineModeIsEnabled|LocalEntryNotFoundError|HF_HUB_OFFLINE|outgoing traffic has been disabled"
    r"|couldn't connect to '?https://huggingface|Offline mode is enabled|Couldn't reach '.*' on the Hub",
    re.IGNORECASE,
)
_CACHES = {"huggingface.co": "~/.cache/huggingface", "pytorch.org": "~/.cache/torch"}
_NO_MODULE = re.compile(r"No module named '?(torch|ray|hivemind)'?$")
_STILL_TRYING_S = 15
_SPOILING = ("imported-twice", "node-lost", "out-of-memory")
_NO_SPACE = re.compile(r"No space left on device|Disk quota exceeded")


def outside_contacts(history: History) -> list[tuple[Dialled | LookupFailed, str]]:
    """Every try at a host beyond the cluster, with its name or address."""
    dials = [(each, each.address) for each in outside_dials(history)]
    names = [(each, each.name) for each in history.of(LookupFailed) if "." in each.name]
    return [*names, *dials]


def lab_limit(failed: FailedJob) -> Reason | None:
    """The reason for an unknown verdict, with the flag that cures it."""
    first = failed.first
    of_first = _lacked(failed, first) if first and first.fault is None else None
    return (
        _broken_simulation(failed)
        or _spoiled_by_the_lab(failed)
        or _never_stopped(failed)
        or of_first
        or stuck_on_slurm_gap(failed.history, failed.first)
        or pod_gap(failed)
        or own_host(failed)
        or _no_internet(failed)
        or _out_of_disk(failed)
    )


def _broken_simulation(failed: FailedJob) -> Reason | None:
    """A job cannot be blamed for what it meets on GPUs that are only half simulated."""
    lost = losses(failed.history, [NotSimulated])
    return Reason("probe-failed", lost[0].detail) if lost else None


def _spoiled_by_the_lab(failed: FailedJob) -> Reason | None:
    # A machine that falls silent as the job ends is noticed only by the lab's last requests.
    codes = (*_SPOILING, "lab-error") if failed.history.run.machines else _SPOILING
    troubles = (each for each in failed.history.of(LabTrouble) if each.code in codes)
    return next((Reason(each.code, each.reason) for each in troubles), None)


def _never_stopped(failed: FailedJob) -> Reason | None:
    """A job whose steps could not be counted runs on until its time is up."""
    is_late = failed.ending.how == "timeout" and failed.first is None
    return uncounted_steps(failed.scenario, failed.history, failed.job) if is_late else None


def _lacked(failed: FailedJob, first: FailedProcess) -> Reason | None:
    history = failed.history
    if reason := gpu_gap(history, failed.job, first.errors) or slurm_gap(history, first):
        return reason
    if first.says(_OFFLINE_HUB):
        text = (
            f"{first.actor} wanted the Hugging Face hub, and nodes have no internet. Download what it needs "
            "once, and pass --mount ~/.cache/huggingface"
        )
        return Reason("no-internet", text)
    for lack in history.of(Withheld):
        if lack.process == first.process.id:
            source = history.source(first.raised.stack) if first.raised else None
            text = f"{first.actor} wanted {lack.thing}{at(source)}, which you have and the nodes lack; {lack.cure}"
            return Reason(lack.code, text)
    if reason := launch_gap(history, first):
        return reason
    missing = next(filter(None, map(_NO_MODULE.search, first.errors)), None)
    if missing and first.actor.role == "launcher":
        text = f"the launcher needs {missing[1]}, which the nodes' Python lacks; `pip install 'distlab[{missing[1]}]'`"
        return Reason("missing-library", text)
    for old in history.of(UnknownVersion) if first.actor.role == "launcher" else ():
        if old.is_older and old.library == "ray":
            return Reason("missing-library", f"the launcher needs ray {old.known}, and the nodes have {old.version}")
    named = history.absolute(first.raised.filename) if first.raised and first.raised.filename else None
    for each in history.of(NotMounted):
        if each.path == named or (named is None and any(each.path in error for error in first.errors)):
            mount = each.mount if each.mount.startswith("~") and " " not in each.mount else shlex.quote(each.mount)
            text = f"{first.actor} wanted {each.path}, which you have and the nodes lack; pass --mount {mount}"
            return Reason("not-mounted", text)
    return None


def _no_internet(failed: FailedJob) -> Reason | None:
    history, first = failed.history, failed.first
    for event, host in outside_contacts(history):
        is_current = not failed.is_stuck or failed.ending.time - event.time < _STILL_TRYING_S
        if is_current and failed.ending.how != "stalled" and _is_internet(host) and is_to_blame(failed, event):
            if first is None or first.cause == "own" or any(host in error for error in first.errors):
                cache = next((path for domain, path in _CACHES.items() if host.endswith(domain)), "FOLDER")
                text = (
                    f"{history.actor(event)} tried to reach {host}, and nodes have no route to the internet. Download "
                    f"what it needs once, and put it in the project or pass --mount {cache}"
                )
                return Reason("no-internet", text)
    return None


def _out_of_disk(failed: FailedJob) -> Reason | None:
    history, first = failed.history, failed.first
    is_planned = any(fault.kind == "disk-full" for fault in history.of(FaultFired))
    # torch.save does not pass the reason on, and other writers remove their file and so free the disk again.
    is_full = any(each.kind == "full-disk" for each in history.of(Remark))
    if first is None or not (is_full or (first.says(_NO_SPACE) and not is_planned)):
        return None
    return Reason(
        "full-disk",
        f"{first.actor} failed when its node's disk filled. Give the pods more room in the pod template"
        if history.run.machines
        else f"{first.actor} failed when this machine's disk filled. Free some space; the nodes' files are under "
        "DISTLAB_STATE_DIR (/var/tmp by default) on namespaces, and in the engine's storage on Docker",
    )


def _is_internet(host: str) -> bool:
    """Libraries ask cloud metadata services on their own, and get by without an answer."""
    try:
        # The second is what comes of a node's address with a port stuck to it.
        return not (ipaddress.ip_address(host).is_link_local or host.startswith("fd00:77:"))
    except ValueError:
        return not host.endswith(".internal")
