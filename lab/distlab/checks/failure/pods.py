"""Failures that come from what a pod is: its names, its variables and its shared memory."""

from __future__ import annotations

import re
import signal

from distlab.base.words import counted
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.pod_gaps import failed_lookups, joins_of, other_namespace, pods_of, shape_not_followed
from distlab.checks.naming_ranks import at
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.events import Caught, Joining, Raised
from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.pods import DEFAULT_SHARED_MEMORY_BYTES, Pod, Pods
from distlab.scenario.model.scenario import Scenario

SHARED_MEMORY_FULL = FindingKind("shared-memory-full", "a pod ran out of /dev/shm", moves_with_shape=True)

_NO_SHARED_MEMORY = re.compile(
    r"unable to (write to file|allocate shared memory\(shm\) for file) </torch_.*No space left on device"
    r"|killed by signal: Bus error|No space left on device: '/dev/shm/"
)
_RANK_OF_A_POD = (
    "start the script with torchrun, which gives each process its own RANK; "
    "or compute it as RANK * processes per pod + local rank"
)


def pod_failure(failed: FailedJob) -> Finding | None:
    """These come before the lab's limits, since they look like a full disk or a want of the internet."""
    if (pods := pods_of(failed.scenario, failed.job)) is None:
        return None
    by_node = pods.on_nodes(failed.scenario.cluster.nodes)
    if other_namespace(failed, pods) or shape_not_followed(failed, pods):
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


def _unknown_peer(failed: FailedJob, by_node: dict[str, Pod]) -> Finding | None:
    history, lookups = failed.history, failed_lookups(failed)
    for lookup in lookups:
        host, _, domain = lookup.name.partition(".")
        meant = next((pod for pod in by_node.values() if host in (pod.hostname, pod.name)), None)
        askers = [history.actor(each) for each in lookups if each.name == lookup.name]
        if meant is None and (names := _names_beside(failed, lookup.name)):
            message = f"{askers[0]} could not resolve {lookup.name}: its Service has no pod of that name"
            return failed.finding("unreachable", message, askers, fix=f"its pods are {', '.join(names[:4])}")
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
        return failed.finding("unreachable", f"{askers[0]} could not resolve {lookup.name}: {why}", askers, fix=fix)
    return None


def _names_beside(failed: FailedJob, name: str) -> list[str]:
    """The pods' names in the Service that `name` is in. There are none if it is a pod that the lab left out."""
    pods, (host, _, domain) = pods_of(failed.scenario, failed.job), name.partition(".")
    if not pods or not domain or any(host == pod.hostname for pod in pods.members):
        return []
    # `x.NAMESPACE` is another Service.
    members = [pod for pod in pods.members if f"{pod.domain}.".startswith(f"{domain}.")]
    return [f"{pod.hostname}.{domain}" for pod in members if domain not in str(pod.domain).split(".")[1:2]]


def _too_few_ranks(failed: FailedJob, pods: Pods) -> Finding | None:
    """The ranks wait for peers that the manifest never starts, or not while they run."""
    history, joins = failed.history, joins_of(failed.history, failed.job)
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
    pods = pods_of(scenario, history.actor(twins[0]).job) if twins else None
    if pods and all(_has_pods_rank(history, pods, each) for each in twins):
        if len({each.node for each in twins}) < len(twins):
            return f"the pod's RANK counts pods, so {_RANK_OF_A_POD}"
    return None
