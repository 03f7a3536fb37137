"""The `run` check: every job did its work, or the one reason why it did not."""

from __future__ import annotations

from collections.abc import Callable

from distlab.base.words import counted, name_ranks
from distlab.checks.base import Check, Outcome
from distlab.checks.failure.batch_scripts import abandoned_steps, name_the_batch_job
from distlab.checks.failure.broken_calls import mismatched_call, timed_out_call
from distlab.checks.failure.earlier_errors import earlier_errors, survived_errors
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.forwarding import UNFORWARDED, forwarding_notes, unforwarded_variable
from distlab.checks.failure.ipv6 import ipv4_assumed, ipv6_notes
from distlab.checks.failure.lab_limits import lab_limit, outside_contacts
from distlab.checks.failure.launch_gaps import incomplete_launch
from distlab.checks.failure.misses import miss_notes, with_misses
from distlab.checks.failure.missing_files import missing_on_node
from distlab.checks.failure.missing_gpu import gpu_hint, idle_for_want_of_gpu
from distlab.checks.failure.network import (
    has_connected,
    loopback_only,
    rendezvous_mismatch,
    says_it_gave_up,
    unreachable,
)
from distlab.checks.failure.nfs_hints import nfs_hints
from distlab.checks.failure.own_ranks import advise_on_own_ranks
from distlab.checks.failure.pod_notes import pod_notes
from distlab.checks.failure.pods import SHARED_MEMORY_FULL, pod_failure
from distlab.checks.failure.preempted import add_preemption, preemptions, restarted_too_soon
from distlab.checks.failure.ranks import left_early, rank_failed
from distlab.checks.failure.stack_notes import map_location_notes, version_notes
from distlab.checks.failure.stuck import hang, timeout
from distlab.checks.failure.taken_ports import port_taken
from distlab.checks.failure.until import how_it_ended, stopped_too_soon
from distlab.checks.failure.waiting_launchers import explain_spare_launchers, explain_waiting_launchers
from distlab.checks.failure.world import world_mismatch
from distlab.checks.files.private_disks import MISSING_ON_NODE
from distlab.checks.naming_ranks import at, ranks_of
from distlab.history.coverage import losses
from distlab.history.history import History
from distlab.history.result import Finding, Note, Reason
from distlab.history.roster import Process
from distlab.history.runs import Runs
from distlab.protocol.events import (
    Bound,
    Caught,
    Dialled,
    FaultFired,
    FileChanged,
    FileRead,
    Identified,
    Joined,
    Joining,
    NotSimulated,
    Raised,
)
from distlab.protocol.message import Message
from distlab.protocol.reports import Output
from distlab.scenario.model.declarations import FindingKind, NoSettings
from distlab.scenario.model.scenario import Scenario

# In order of precedence.
_EXPLANATIONS: tuple[Callable[[FailedJob], Finding | None], ...] = (
    unforwarded_variable,
    port_taken,
    ipv4_assumed,
    loopback_only,
    rendezvous_mismatch,
    unreachable,
    missing_on_node,
    mismatched_call,
    timed_out_call,
    left_early,
    rank_failed,
    hang,
)
_MAX_CONSEQUENCES = 12


class RunCheck(Check):
    name = "run"
    has_key = False
    is_default = True
    findings_outlast_losses = True
    kinds = (
        FindingKind("port-race", "a port that the job had found free was taken when it bound it", is_about_a_port=True),
        FindingKind("port-in-use", "a rank or a launcher could not bind its port", is_about_a_port=True),
        FindingKind(
            "loopback-only",
            "a rank listens on an address that other nodes cannot reach",
            is_about_a_port=True,
            moves_with_shape=True,
        ),
        FindingKind(
            "rendezvous-mismatch",
            "the ranks try to meet at different addresses or ports",
            is_about_a_port=True,
            moves_with_shape=True,
        ),
        FindingKind(
            "unreachable", "a rank could not reach or resolve another", is_about_a_port=True, moves_with_shape=True
        ),
        MISSING_ON_NODE,
        UNFORWARDED,
        SHARED_MEMORY_FULL,
        FindingKind("left-early", "a rank exited with 0 while others still needed it", moves_with_shape=True),
        FindingKind("rank-failed", "a rank raised an exception, crashed or exited with an error"),
        FindingKind("hang", "the ranks wait for each other forever", moves_with_shape=True),
        FindingKind("timeout", "the job still ran when its time was up", moves_with_shape=True),
        FindingKind("world-mismatch", "a process group has the wrong size or ranks"),
    )

    def needs(self, settings: NoSettings) -> list[type[Message]]:
        return [Identified, Joining, Joined, Raised, NotSimulated, Output]

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        return _judge_jobs(runs.main.scenario, runs.main.history)


def _judge_jobs(scenario: Scenario, history: History) -> Outcome:
    outcome, done = Outcome(), []
    for job in scenario.jobs:
        if mismatch := world_mismatch(scenario, history, job):
            outcome.findings.append(mismatch)
        ending = history.ending(job)
        if failed := FailedJob.of(scenario, history, job):
            if of_pods := pod_failure(failed):
                outcome.findings.append(of_pods)
            elif (reason := lab_limit(failed)) or (reason := restarted_too_soon(failed, finding := _explain(failed))):
                outcome.unknown.append(reason)
            else:
                outcome.findings.append(finding)
        elif ending is None:
            outcome.unknown.append(Reason("evidence-lost", f"the record of the job {job} ends before the job did"))
        elif ending.how != "skipped":
            outcome.unknown += stopped_too_soon(scenario, history, job) or _why_untested(scenario, history, job)
            outcome.notes += _internet_notes(history, job) + ipv6_notes(history, job) + abandoned_steps(history, job)
            outcome.notes += miss_notes(history, job) + survived_errors(history, job)
            done.append(f"{job} {how_it_ended(scenario, history, job)}, with {_extent(history, job)}")
        outcome.notes += _restart_notes(history, job) + map_location_notes(history, job)
        outcome.notes += pod_notes(scenario, history, job) + forwarding_notes(scenario, history, job)
    for finding in outcome.findings:
        advise_on_own_ranks(scenario, history, finding)
    outcome.notes += version_notes(history)
    _account_for_skipped_jobs(scenario, history, outcome)
    outcome.summary = "; ".join(done)
    return outcome


def _extent(history: History, job: str) -> str:
    ranks = history.rank_nodes(job)
    workers = [each for each in history.roster.since_restart(job) if each.labels and not each.joining]
    nodes = {*ranks.values(), *(each.node for each in workers)}
    others = f" and {counted(len(workers), 'worker')}" if workers else ""
    return f"{counted(len(ranks), 'rank')}{others} on {counted(len(nodes), 'node')}"


def _explain(failed: FailedJob) -> Finding:
    history = failed.history
    finding = next(filter(None, (explain(failed) for explain in _EXPLANATIONS)), None) or timeout(failed)
    if finding.kind in ("hang", "left-early", "rank-failed", "timeout"):
        if failed.divergence and finding.kind != "timeout" and not any("first differ" in x for x in finding.evidence):
            finding.evidence.append(failed.divergence.describe(history))
        finding.evidence += earlier_errors(failed, finding)
        finding = with_misses(failed, finding)
    if finding.kind in ("hang", "timeout"):
        explain_waiting_launchers(failed, finding)
    if finding.kind in ("hang", "rank-failed", "timeout"):
        explain_spare_launchers(failed, finding)
    if lost := losses(history, [Bound, Dialled, FileChanged, FileRead]):
        finding.evidence.append(f"the lab may have missed the cause: {lost[0].detail}")
    if finding.kind == "rank-failed" and failed.first and (hint := gpu_hint(history, failed.job, failed.first.errors)):
        finding.evidence.append(hint)
    if finding.kind == "rank-failed" and (first := failed.first):
        finding.evidence[:0] = name_the_batch_job(history, first)
        finding.evidence += nfs_hints(failed)
        finding.evidence += [
            f"it had tried to reach {host}; if that is why it failed, note that nodes have no route to the internet"
            for event, host in outside_contacts(history)
            if history.actor(event) == first.actor and says_it_gave_up(first, event)
        ][:1]
    finding.evidence += [
        f"the fault `{fault.kind}` on {fault.target} had fired: {fault.effect}"
        for fault in history.of(FaultFired)
        if fault.target not in finding.message and fault.kind != "preempt"
    ]
    add_preemption(failed, finding)
    effects: dict[str, list[int]] = {}
    others: dict[str, list[int]] = {}
    for failure in failed.failures:
        is_the_finding = failure is failed.first and failure.describe() in finding.message
        is_only_a_parent = failure.cause == "secondary" and failure.process.role == "starter"
        if failure.actor.rank is not None and not is_the_finding and not is_only_a_parent:
            what = failure.describe()
            if failure.cause == "lost-peer" and failure.raised and failure is not failed.first:
                # Each victim's message names its own socket, and would bury the cause under near copies.
                verb = "caught" if isinstance(failure.raised, Caught) else "raised"
                what = f"lost a peer and {verb} {failure.raised.type}{at(history.source(failure.raised.stack))}"
            is_apart = failure.actor.rank not in finding.ranks and failed.has_another_error(failure)
            (others if is_apart else effects).setdefault(what, []).append(failure.actor.rank)
    finding.evidence += [
        f"this may have a cause of its own: {name_ranks(ranks)} {what}" for what, ranks in others.items()
    ][:_MAX_CONSEQUENCES]
    finding.consequences = [f"{name_ranks(ranks)} {what}" for what, ranks in effects.items()][:_MAX_CONSEQUENCES]
    return finding


def _why_untested(scenario: Scenario, history: History, job: str) -> list[Reason]:
    settings = scenario.jobs[job]
    # One that was preempted for good may not have got as far as its peers.
    if settings.background or any(not each.ranks for each in preemptions(history, job)):
        return []
    if history.run.gpus == "none" and (reason := idle_for_want_of_gpu(history, job, independent=settings.independent)):
        return [reason]
    if reason := incomplete_launch(history, job):
        return [reason]
    used = {each.node for each in history.ranks_of(job)}
    is_undisturbed = not history.of(FaultFired) and not settings.independent
    if settings.traits.may_leave_nodes_out and is_undisturbed and len(used) == 1 < len(history.planned_ranks(job)):
        return [
            Reason(
                "one-node",
                f"{settings.launcher} ran {job} on {min(used)} alone, so nothing between nodes was tested. Check "
                "its `nnodes`, or give the other nodes longer to join with `rdzv-conf: {last_call_timeout: N}`",
            )
        ]
    planned = sum(map(len, history.planned_ranks(job).values()))
    if planned < 2 or settings.independent or has_connected(history, job):
        return []
    if not history.run.watched:
        return [
            Reason(
                "not-watched", f"with the watcher off, the lab cannot tell whether the ranks of {job} ever connected"
            )
        ]
    if lost := losses(history, [Dialled]):
        return [Reason("evidence-lost", lost[0].detail)]
    return [
        Reason(
            "never-connected",
            f"the {planned} ranks of {job} never connected to each other or to a server, so nothing distributed was "
            "tested. Check that the script sets itself up from the launcher's variables, or say "
            "`independent: true` if it is meant to",
        )
    ]


def _internet_notes(history: History, job: str) -> list[Note]:
    notes: dict[str, Note] = {}
    for event, host in outside_contacts(history):
        stack = event.stack if isinstance(event, Dialled) else []
        # Libraries' own probes get no note: only the standard library may lie between the job's line and the dial.
        is_jobs_own = history.user_frame(stack) and not any("-packages/" in frame[0] for frame in stack)
        if is_jobs_own and (actor := history.actor(event)).job == job:
            message = f"{actor} tried to reach {host}{at(history.source(stack))}; nodes have no route out"
            notes.setdefault(host, Note(kind="no-internet", message=message, job=job, ranks=ranks_of([actor])))
    return list(notes.values())


def _goes_on_after(history: History, process: Process, attempt: int) -> bool:
    later = (each for each in history.ranks_of(process.job) if history.roster.actor(each.id).attempt > attempt)
    return any(process in each.lineage() for each in later)


def _restart_notes(history: History, job: str) -> list[Note]:
    notes = []
    preempted = {each.attempt - 1 for each in preemptions(history, job)}
    for attempt in sorted(set(range(history.roster.last_attempt(job))) - preempted):
        # A driver is not restarted with its workers.
        ranks = [] if history.has_pool(job) else history.ranks_of(job, attempt)
        # Nor is a script that spawns one group of ranks after another, and fails with the last.
        ranks = [each for each in ranks if not _goes_on_after(history, each, attempt)]
        faults = [fault for rank in ranks if (fault := history.was_killed(rank))]
        errors: list[Raised] = sorted((rank.raised for rank in ranks if rank.raised), key=lambda each: each.time)
        if faults:
            why = f"after the fault `{faults[0].kind}` on {faults[0].target}"
        elif errors:
            why = f"after {history.actor(errors[0])} raised {errors[0].type}{at(history.source(errors[0].stack))}"
        elif any(rank.exit and rank.exit.status for rank in ranks):
            why = "after its ranks had failed or were stopped"
        else:
            continue
        notes.append(Note(kind="restart", message=f"attempt {attempt} of {job} was restarted {why}", job=job))
    return notes


def _account_for_skipped_jobs(scenario: Scenario, history: History, outcome: Outcome) -> None:
    for job, settings in scenario.jobs.items():
        if (ending := history.ending(job)) and ending.how == "skipped" and not settings.background:
            if outcome.findings:
                outcome.findings[-1].consequences.append(f"the job {job} never started")
            elif not outcome.unknown:
                outcome.unknown.append(
                    Reason(
                        "never-started", f"the job {job} never started, because {settings.after} did not become ready"
                    )
                )
