"""What a job may have wanted of its cluster or its image, and the lab's pods lack."""

from __future__ import annotations

import re

from distlab.base.paths import is_within
from distlab.base.words import counted
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.network import is_loopback, is_to_blame
from distlab.history.error_messages import NO_SUCH_FILE
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.protocol.events import Dialled, FileChanged, Joining, Listened, LookupFailed
from distlab.scenario.model.pods import Pods
from distlab.scenario.model.scenario import Scenario

# The last two are what JAX says when it could not ask for its peers.
_NO_API_SERVER = re.compile(
    r"Service token file does not exist|/var/run/secrets/kubernetes\.io|\b10\.96\.0\.1\b"
    r"|coordinator_address should be defined|Number of processes must be defined"
)
_READ_ONLY = re.compile("Read-only file system")


def pods_of(scenario: Scenario, job: str) -> Pods | None:
    return scenario.cluster.pods if scenario.jobs[job].traits.runs_pods else None


def failed_lookups(failed: FailedJob) -> list[LookupFailed]:
    return [each for each in failed.history.of(LookupFailed) if is_to_blame(failed, each)]


def joins_of(history: History, job: str) -> list[Joining]:
    return [each.joining for each in history.roster.since_restart(job) if each.joining]


def pod_gap(failed: FailedJob) -> Reason | None:
    """The reason for an unknown verdict, if the job wanted what the lab left out of its manifest."""
    if (pods := pods_of(failed.scenario, failed.job)) is None:
        return None
    history, first = failed.history, failed.first
    if text := other_namespace(failed, pods) or shape_not_followed(failed, pods) or _endless_init(failed, pods):
        return Reason("not-simulated", text)
    hostnames = {pod.hostname for pod in pods.members[: failed.scenario.cluster.nodes]}
    for lookup in failed_lookups(failed):
        is_in_cluster = "." not in lookup.name or re.search(r"\.svc(\.|$)", lookup.name)
        host = lookup.name.partition(".")[0]
        is_left_out = any(host == pod.hostname for pod in pods.members)
        if (is_in_cluster or is_left_out) and host not in hostnames:
            text = (
                f"{history.actor(lookup)} looked up {lookup.name}, which is no pod of this run and no Service of theirs"
            )
            return Reason("not-simulated", text)
    if (sidecar := next((gap for gap in pods.gaps if gap.is_a_server), None)) and _missed_a_sidecar(failed):
        return Reason("not-simulated", f"the job found nothing listening in its own pod; {sidecar.message}")
    if first is None or first.fault or first.cause == "lost-peer":
        return None
    if first.says(_NO_API_SERVER):
        return Reason("not-simulated", f"{first.actor} {first.describe()}; no API server is there to be asked")
    if first.says(_READ_ONLY):
        cure = "pods cannot write in your system's folders as in an image's; mount a volume there, or pass --image"
        return Reason("not-simulated", f"{first.actor} {first.describe()}; {cure}")
    for gap in pods.gaps:
        if any(_shows(history, first, sign) for sign in gap.signs) or (
            gap.is_the_image and _may_be_in_the_image(failed, pods)
        ):
            return Reason("not-simulated", f"{first.actor} {first.describe()}; {gap.message}")
    return None


def other_namespace(failed: FailedJob, pods: Pods) -> str | None:
    known = {name for pod in pods.members for name in pod.names if ".svc" not in name}
    for lookup in () if pods.has_namespace else failed_lookups(failed):
        name, is_full, _ = lookup.name.partition(".svc")
        if is_full and name not in known and name.rpartition(".")[0] in known:
            return f"the job looked up {lookup.name}, and the {pods.kind} names no namespace; set `metadata.namespace`"
    return None


def shape_not_followed(failed: FailedJob, pods: Pods) -> str | None:
    ranks = failed.scenario.ranks_by_node(failed.job)
    asked = max((each.world for each in joins_of(failed.history, failed.job)), default=0)
    if not pods.is_reshaped(ranks) or not sum(ranks.values()) < asked <= sum(pod.ranks for pod in pods.members):
        return None
    given = counted(sum(ranks.values()), "rank")
    return f"the lab ran {given}, and the job still asked for {asked}; make the manifest itself smaller"


def _endless_init(failed: FailedJob, pods: Pods) -> str | None:
    """It often waits in a loop for another service, or with a program that only its own image has."""
    started = {
        each.node for each in failed.history.roster.principals(failed.job) if each.parent or each.role == "starter"
    }
    for node, pod in pods.on_nodes(failed.scenario.cluster.nodes).items():
        if failed.ending.how == "timeout" and failed.first is None and pod.init_containers and node not in started:
            log = f"logs/{failed.job}.launcher.{node}.log"
            return f"the init containers of {pod.hostname} did not end, and they ran without their own image; see {log}"
    return None


def _missed_a_sidecar(failed: FailedJob) -> bool:
    served = {each.port for each in failed.history.of(Listened)}
    refused = (each for each in failed.history.of(Dialled) if each.outcome == "refused" and each.port not in served)
    return any(is_loopback(each.address) and is_to_blame(failed, each) for each in refused)


def _may_be_in_the_image(failed: FailedJob, pods: Pods) -> bool:
    """Whether the job missed a file outside its code, its volumes and all that the run wrote."""
    history, first = failed.history, failed.first
    named = first.exception.filename if first and first.exception and first.says(NO_SUCH_FILE) else None
    if not named or not named.startswith("/") or any(each.path == named for each in history.of(FileChanged)):
        return False
    own = (history.run.project, "/tmp", "/dev", *pods.links, *history.run.shared, *failed.scenario.cluster.private)
    return not any(is_within(named, history.absolute(each)) for each in own)


def _shows(history: History, failure: FailedProcess, sign: str) -> bool:
    pattern = rf"\b{re.escape(sign)}" if sign[0].isalnum() else re.escape(sign)
    if not any(re.search(pattern + r"\b" * sign[-1].isalnum(), line) for line in failure.last_errors):
        return False
    if not sign.startswith("/"):
        return True
    # A volume starts empty, but a file that the run itself wrote there is the job's to find.
    named = failure.exception.filename if failure.exception else None
    written = (each.path for each in history.of(FileChanged))
    is_runs_own = named and is_within(named, sign) and any(each.endswith(named.removeprefix(sign)) for each in written)
    return failure.lacks_a_file and not is_runs_own
