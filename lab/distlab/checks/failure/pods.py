"""Failures that come from what a pod is: its names, its variables and its shared memory."""

from __future__ import annotations

import re
import signal

from distlab.base.paths import is_within
from distlab.base.words import counted
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.network import is_loopback, is_to_blame
from distlab.checks.naming_ranks import at
from distlab.history.failed_processes import FailedProcess, describe_exception
from distlab.history.history import History
from distlab.history.result import Finding, Note, Reason
from distlab.history.roster import Process
from distlab.protocol.events import Caught, Dialled, FileChanged, FileKept, Joining, Listened, LookupFailed, Raised
from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.pods import DEFAULT_SHARED_MEMORY_BYTES, Pod, Pods
from distlab.scenario.model.scenario import Scenario

SHARED_MEMORY_FULL = FindingKind("shared-memory-full", "a pod ran out of /dev/shm", moves_with_shape=True)

_NO_SHARED_MEMORY = re.compile(
    r"unable to (write to file|allocate shared memory\(shm\) for file) </torch_.*No space left on device"
    r"|killed by signal: Bus error|No space left on device: '/dev/shm/"
)
# The last two are what JAX says when it could not ask for its peers.
_NO_API_SERVER = re.compile(
    r"Service token file does not exist|/var/run/secrets/kubernetes\.io|\b10\.96\.0\.1\b"
    r"|coordinator_address should be defined|Number of processes must be defined"
)
_READ_ONLY = re.compile("Read-only file system")
_RANK_OF_A_POD = (
    "start the script with torchrun, which gives each process its own RANK; "
    "or compute it as RANK * processes per pod + local rank"
)


def _pods_of(scenario: Scenario, job: str) -> Pods | None:
    return scenario.cluster.pods if scenario.jobs[job].traits.runs_pods else None


def pod_failure(failed: FailedJob) -> Finding | None:
    """These come before the lab's limits, since they look like a full disk or a want of the internet."""
    if (pods := _pods_of(failed.scenario, failed.job)) is None:
        return None
    by_node = pods.on_nodes(failed.scenario.cluster.nodes)
    if _other_namespace(failed, pods) or _shape_not_followed(failed, pods):
        return None
    return _out_of_shared_memory(failed, by_node) or _unknown_peer(failed, by_node) or _too_few_ranks(failed, pods)


def _out_of_shared_memory(failed: FailedJob, by_node: dict[str, Pod]) -> Finding | None:
    history = failed.history
    # A loader's worker only prints the error, and its rank then waits for a batch that never comes.
    errors = [each for each in (*history.of(Raised), *history.of(Caught)) if _NO_SHARED_MEMORY.search(each.message)]
    culprits = [
        (history.actor(each), f"ran out of it{at(history.source(each.stack))}", history.source(each.stack))
        for each in sorted(errors, key=lambda each: (history.user_frame(each.stack) is None, each.time))
        if failed.troubled_since(each) is not None
    ]
    first = failed.first
    if first and first.cause == "own" and first.process.exit and first.process.exit.status == -signal.SIGBUS:
        culprits.append((first.actor, "was killed by SIGBUS, as a process is that touches a page of a full one", None))
    for actor, what, source in culprits:
        pod = by_node[actor.node]
        if (size := pod.shared_memory_bytes) is not None:
            is_default = size == DEFAULT_SHARED_MEMORY_BYTES
            return failed.finding(
                SHARED_MEMORY_FULL.name,
                f"/dev/shm in the pod {pod.hostname} holds only {size / 2**20:g} MB, and {actor} {what}",
                [each for each, _, _ in culprits],
                source=source,
                fix="mount an emptyDir with `medium: Memory` at /dev/shm"
                if is_default
                else "raise the `sizeLimit` of the emptyDir at /dev/shm, or the container's limit of memory",
            )
    return None


def _failed_lookups(failed: FailedJob) -> list[LookupFailed]:
    return [each for each in failed.history.of(LookupFailed) if is_to_blame(failed, each)]


def _unknown_peer(failed: FailedJob, by_node: dict[str, Pod]) -> Finding | None:
    history, lookups = failed.history, _failed_lookups(failed)
    for lookup in lookups:
        host, _, domain = lookup.name.partition(".")
        meant = next((pod for pod in by_node.values() if host in (pod.hostname, pod.name)), None)
        if meant is None:
            continue
        own = [name for name in meant.names if name.partition(".")[0] == meant.hostname]
        if lookup.name in own:
            return None  # It is the condition no-dns.
        if not own:
            why = "no Service selects that pod under the name of its `subdomain`"
            fix = "add a headless Service that selects the pods, and give its name as their `subdomain`"
        else:
            why = "that is not its Service" if domain else "a pod's bare name resolves only inside that pod"
            fix = f"call it {min(own, key=len)}"
        askers = [history.actor(each) for each in lookups if each.name == lookup.name]
        return failed.finding("unreachable", f"{askers[0]} could not resolve {lookup.name}: {why}", askers, fix=fix)
    return None


def _joins(history: History, job: str) -> list[Joining]:
    return [each.joining for each in history.roster.since_restart(job) if each.joining]


def _too_few_ranks(failed: FailedJob, pods: Pods) -> Finding | None:
    """The ranks wait for peers that the manifest never starts, or not while they run."""
    history, joins = failed.history, _joins(failed.history, failed.job)
    is_waiting = failed.is_stuck or (failed.first is not None and failed.first.is_of_the_network)
    if not is_waiting or any(each.joined for each in history.roster.since_restart(failed.job)):
        return None
    started = {each.node for each in history.roster.since_restart(failed.job)}
    for node, pod in pods.on_nodes(failed.scenario.cluster.nodes).items():
        at_once = pods.groups[pod.group].at_once if pod.group in pods.groups else None
        peers = [each for each in pods.members if each.group == pod.group]
        if node not in started and at_once and at_once < len(peers) and (joins or failed.ending.how == "stalled"):
            message = f"the pod {pod.hostname} never started, as `parallelism` lets only {at_once} of {len(peers)} run"
            waiting = [history.actor(each) for each in joins]
            fix = "make `parallelism` equal to `completions`"
            return failed.finding("hang", f"{message}, and they wait for it", waiting, fix=fix)
    count = failed.scenario.cluster.nodes
    is_one_each = sorted(each.rank for each in joins) == list(range(count)) and len({x.node for x in joins}) == count
    if not (is_one_each and joins[0].world > count and _has_pods_rank(history, pods, joins[0])):
        return None
    source = history.source(joins[0].stack)
    return failed.finding(
        "world-mismatch",
        f"each of {counted(count, 'pod')} joined as one rank{at(source)}, in a group of {joins[0].world}: "
        f"the {pods.kind}'s RANK counts pods, and its WORLD_SIZE counts processes",
        [history.actor(each) for each in joins],
        source=source,
        fix=_RANK_OF_A_POD,
    )


def _has_pods_rank(history: History, pods: Pods, join: Joining) -> bool:
    """Whether a process joined with the RANK of its pod, which no torchrun had replaced."""
    variables = pods.on_nodes(len(pods.members))[join.node].container.variables
    given = {each.name: each.text for each in variables}.get("RANK")
    is_launched = any(each.role == "rank" for each in history.roster.processes[join.process].lineage())
    return given == str(join.rank) and not is_launched


def rank_of_a_pod(scenario: Scenario, history: History, twins: list[Joining]) -> str | None:
    """The fix, if several processes of one pod each took the pod's RANK for their own."""
    pods = _pods_of(scenario, history.actor(twins[0]).job) if twins else None
    if pods and all(_has_pods_rank(history, pods, each) for each in twins):
        if len({each.node for each in twins}) < len(twins):
            return f"the pod's RANK counts pods, so {_RANK_OF_A_POD}"
    return None


def pod_gap(failed: FailedJob) -> Reason | None:
    """The reason for an unknown verdict, if the job wanted what the lab left out of its manifest."""
    if (pods := _pods_of(failed.scenario, failed.job)) is None:
        return None
    history, first = failed.history, failed.first
    if text := _other_namespace(failed, pods) or _shape_not_followed(failed, pods) or _endless_init(failed, pods):
        return Reason("not-simulated", text)
    hostnames = {pod.hostname for pod in pods.members[: failed.scenario.cluster.nodes]}
    for lookup in _failed_lookups(failed):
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
        if any(_shows(history, first, sign) for sign in gap.signs):
            return Reason("not-simulated", f"{first.actor} {first.describe()}; {gap.message}")
    return None


def _other_namespace(failed: FailedJob, pods: Pods) -> str | None:
    known = {name for pod in pods.members for name in pod.names if ".svc" not in name}
    for lookup in () if pods.has_namespace else _failed_lookups(failed):
        name, is_full, _ = lookup.name.partition(".svc")
        if is_full and name not in known and name.rpartition(".")[0] in known:
            return f"the job looked up {lookup.name}, and the {pods.kind} names no namespace; set `metadata.namespace`"
    return None


def _shape_not_followed(failed: FailedJob, pods: Pods) -> str | None:
    ranks = failed.scenario.ranks_by_node(failed.job)
    asked = max((each.world for each in _joins(failed.history, failed.job)), default=0)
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


def pod_notes(scenario: Scenario, history: History, job: str) -> list[Note]:
    if (pods := _pods_of(scenario, job)) is None:
        return []
    notes = [Note(kind="not-imitated", message=gap.message, job=job) for gap in pods.gaps]
    if pods.is_reshaped(ranks := scenario.ranks_by_node(job)) and history.run.variant is None:
        planned = f"{counted(sum(pod.ranks for pod in pods.members), 'rank')} in {counted(len(pods.members), 'pod')}"
        message = f"the {pods.kind} has {planned}, and ran with {sum(ranks.values())} in {len(ranks)}"
        notes.append(Note(kind="reshaped", message=message, job=job))
    replaced = [each for each in history.roster.principals(job) if each.has_successor and history.has_failed(each)]
    by_node = pods.on_nodes(scenario.cluster.nodes)
    for process in sorted(replaced, key=lambda each: each.ended)[: len(by_node)]:
        message = f"the pod {by_node[process.node].hostname} was restarted after {_why_it_ended(history, process)}"
        notes.append(Note(kind="restart", message=message, job=job))
    if replaced or scenario.faults or scenario.audit or scenario.checks.get("resume"):
        notes += _files_on_no_volume(scenario, history, job)
    return notes


def is_on_no_volume(scenario: Scenario, history: History, path: str) -> bool:
    """Whether a file is among a container's own, which no restart keeps."""
    volumes = [*history.run.shared, *map(history.absolute, scenario.cluster.private)]
    return scenario.cluster.pods is not None and not any(is_within(path, each) for each in volumes)


def _files_on_no_volume(scenario: Scenario, history: History, job: str) -> list[Note]:
    kept = (each.path for each in history.of(FileKept) if is_within(each.path, history.run.project))
    lost = sorted({path for path in kept if is_on_no_volume(scenario, history, path)})
    if not lost:
        return []
    others = f" and {counted(len(lost) - 1, 'other file')}" if len(lost) > 1 else ""
    message = f"no volume holds {history.shorten(lost[0])}{others}, so a pod that starts again has lost that"
    return [Note(kind="no-volume", message=message, job=job, path=history.shorten(lost[0]))]


def _why_it_ended(history: History, container: Process) -> str:
    inside = (each for each in history.of(Raised) if container in history.roster.processes[each.process].lineage())
    if error := next((each for each in inside if each.fatal), None):
        return f"{history.actor(error)} raised {describe_exception(history, error)}"
    return f"it exited with status {container.exit.status if container.exit else None}"
