"""The `collectives` check: in a job that did not fail, the ranks' calls match and each was answered."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from distlab.base.words import counted, name_ranks
from distlab.checks.base import Check, Outcome
from distlab.checks.failure.divergence import Divergence, compare
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.stuck import SAME_COLLECTIVES
from distlab.checks.naming_ranks import at, minority_ranks, nodes_of, ranks_of
from distlab.checks.training.idleness import common_reason, uses_torch_distributed
from distlab.history.coverage import losses, ranks_without
from distlab.history.groups import Group, groups_of
from distlab.history.history import History
from distlab.history.result import Finding, Reason
from distlab.history.runs import Runs
from distlab.protocol.codes import Transfers
from distlab.protocol.events import (
    Caught,
    Collective,
    CollectivesFolded,
    FaultFired,
    GroupEntered,
    GroupLeft,
    Raised,
    Stack,
)
from distlab.protocol.message import Message
from distlab.scenario.model.declarations import FindingKind, NoSettings

KIND = "collective-mismatch"
_SIDES_NAMED = 4
_SAME_ARGUMENTS = "give the call the same type, shape, reduce op and root on every rank"
_SAME_MESSAGES = "give each send one receive of the same type and tag, and wait for both before the ranks finish"


class CollectivesCheck(Check):
    name = "collectives"
    description = "Checks that the ranks' collectives match, and that each call and each message is answered."
    kinds = (FindingKind(KIND, "ranks made calls that do not match, or one was never answered", moves_with_shape=True),)
    is_default = True

    def needs(self, settings: NoSettings) -> list[type[Message]]:
        """What is lost of the calls themselves is weighed in `judge`, since not every loss matters."""
        return [GroupEntered, GroupLeft]

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        scenario, history = runs.main.scenario, runs.main.history
        failed = [job for job in scenario.jobs if not history.ending(job) or FailedJob.of(scenario, history, job)]
        audit = _Audit(history)
        lost = [each for each in losses(history, [Collective, CollectivesFolded]) if each.cause != "overflow"]
        groups = {job: groups_of(history, job) for job in scenario.jobs if job not in failed}
        if lost and any(groups.values()):
            reasons = [Reason("evidence-lost", each.detail) for each in lost]
            if all(each.cause == "unavailable" for each in lost):
                return Outcome(nothing_to_check=reasons[0])
            return Outcome(unknown=[*reasons])
        # One call out of step puts the later ones out, so only a job's first is a cause.
        firsts = (
            min((each for group in own for each in audit.findings(job, group)), key=_time_of, default=None)
            for job, own in groups.items()
        )
        outcome = Outcome(findings=[each for each in firsts if each])
        if audit.collectives or audit.messages:
            outcome.summary = audit.summary()
        else:
            outcome.nothing_to_check = _why_nothing_was_compared(history, failed, audit)
        return outcome


def _time_of(finding: Finding) -> float:
    return finding.time or 0.0


def _why_nothing_was_compared(history: History, failed: list[str], audit: _Audit) -> str:
    if failed:
        return Reason("job-failed", "the job failed")
    if audit.ambiguous:
        return "several groups of the same ranks ran at once, and could not be told apart"
    if unprobed := ranks_of(ranks_without(history, "process-group")):
        return f"{name_ranks(unprobed)} ran without the lab's probe; start Python without -I, -S, -E and `env -i`"
    if not uses_torch_distributed(history):
        return common_reason(history) or "the job did not use torch.distributed"
    return "no collective was seen on two ranks or more"


@dataclass
class _Audit:
    history: History
    collectives: int = 0
    forgotten: int = 0
    messages: int = 0
    ambiguous: int = 0
    is_cut_short: bool = False
    ranks: set[tuple[str, int]] = field(default_factory=set)

    def summary(self) -> str:
        counts = {"collective": self.collectives, "message": self.messages}
        what = " and ".join(counted(number, noun) for noun, number in counts.items() if number)
        text = f"{counted(len(self.ranks), 'rank')} agreed on {what}"
        text += ", as far as they were seen to get" * self.is_cut_short
        if self.forgotten and any(each.cause == "overflow" for each in losses(self.history, [Collective])):
            text += f"; {self.forgotten:,} more came too fast to be read"
        return text + (f"; {counted(self.ambiguous, 'group')} could not be told apart" if self.ambiguous else "")

    def findings(self, job: str, group: Group) -> Iterator[Finding]:
        self.ambiguous += group.is_ambiguous
        if group.is_ambiguous or len(group.members) < 2:
            return
        until = self._undisturbed_until(job, group)
        has_ended = until == math.inf and all(member.left for member in group.members.values())
        self.is_cut_short |= not has_ended
        owing = [rank for rank, each in group.members.items() if has_ended and each.left and each.left.is_whole]
        before = self.collectives + self.messages
        for logs in group.logs_by_backend():
            divergence, compared, forgotten = compare(logs, owing, until)
            self.collectives += compared
            self.forgotten += forgotten
            if divergence:
                yield self._of_divergence(job, group, divergence)
        if has_ended and len(group.members) == len(group.ranks):
            for receiver in group.members:
                yield from self._of_messages_to(job, group, receiver)
        if self.collectives + self.messages > before:
            self.ranks |= {(job, rank) for rank in group.members}

    def _undisturbed_until(self, job: str, group: Group) -> float:
        """Once a rank is lost, a call fails or the lab steps in, ranks rightly go different ways."""
        history, roster = self.history, self.history.roster
        peers = {
            each.process: roster.processes[each.process]
            for each in history.of(GroupEntered)
            if (actor := history.actor(each)).job == job
            and (actor.launch, actor.attempt) == (group.launch, group.attempt)
        }
        began = min(member.entered.time for member in group.members.values())
        ended = max(member.left.time if member.left else math.inf for member in group.members.values())
        errors = [each for each in history.of(Caught) if each.process in peers and each.how == "call"]
        times = [each.time - each.waited_s for each in errors if began <= each.time <= ended]
        faults = [each for each in history.of(FaultFired) if began <= each.time <= ended]
        times += [each.time for each in faults if each.kind != "pause" and not peers.keys().isdisjoint(each.processes)]
        ending = history.ending(job)
        times += [ending.time] if ending and ending.was_stopped and ending.time < ended else []
        was_restarted = group.attempt < roster.last_attempt(job, group.launch) and not all(
            each.exit and each.exit.status == 0 for each in peers.values() if not each.is_pooled
        )
        raised = [each for each in history.of(Raised) if each.process in peers and began <= each.time]
        if was_restarted or any(each.fatal or peers[each.process].is_pooled for each in raised):
            # With no fault to date it by, a failure may lie any time before its exception was seen.
            times.append(min((each.time for each in faults), default=-math.inf))
        return min(times, default=math.inf)

    def _of_divergence(self, job: str, group: Group, divergence: Divergence) -> Finding:
        call, sides = divergence.odd_call, divergence.describe_sides(self.history)
        where = f"collective {call.sequence:,}" + (f" of {name_ranks(group.ranks)}" if call.group != "0" else "")
        named = "; ".join(sides[:_SIDES_NAMED]) + ("; and others" if len(sides) > _SIDES_NAMED else "")
        if len(divergence.sides) > 1:
            ranks, message = divergence.odd_ranks, f"{where} does not match: {named}"
            fix = SAME_COLLECTIVES if len(divergence.operations) > 1 else _SAME_ARGUMENTS
        else:
            callers = sorted(next(iter(divergence.sides.values())))
            ranks = minority_ranks({"called": callers, "absent": divergence.absent})
            ranks = callers if len(callers) == len(divergence.absent) else ranks
            message = f"{where} was never answered: {named}; {name_ranks(divergence.absent)} finished without it"
            fix = SAME_COLLECTIVES
        return self._finding(job, group, message, ranks, call.stack, divergence.time, fix)

    def _of_messages_to(self, job: str, group: Group, receiver: int) -> Iterator[Finding]:
        """Messages are counted, not paired, so the line is that of the last on its route."""
        members, home = group.members, group.members[receiver]
        assert home.left
        by_tag: dict[int, list[tuple[int, Transfers]]] = defaultdict(list)
        for rank, member in members.items():
            for each in member.left.transfers if member.left else ():
                if each["peer"] == home.entered.place if each["is_send"] else rank == receiver:
                    # NCCL ignores tags.
                    by_tag[0 if group.is_nccl else each["tag"]].append((rank, each))
        rank_at = {member.entered.place: rank for rank, member in members.items()}
        for transfers in by_tag.values():
            sends = [(rank, each) for rank, each in transfers if each["is_send"]]
            receives = [
                (rank_at.get(each["peer"]) if each["peer"] is not None else None, each)
                for _, each in transfers
                if not each["is_send"]
            ]
            senders = {rank for rank, _ in (*sends, *receives)}
            # A receive from any rank may take any message with its tag.
            for route in [senders] if None in senders else [{each} for each in senders]:
                sent = [(rank, each) for rank, each in sends if rank in route]
                expected = [each for rank, each in receives if rank in route]
                self.messages += sum(each["count"] for _, each in sent)
                if fault := self._fault_of_route(receiver, sorted(x for x in route if x is not None), sent, expected):
                    yield self._finding(job, group, *fault, home.left.time, _SAME_MESSAGES)

    def _fault_of_route(
        self, receiver: int, senders: list[int], sent: list[tuple[int, Transfers]], expected: list[Transfers]
    ) -> tuple[str, list[int], Stack] | None:
        given, taken = Counter[str](), Counter[str]()
        for _, each in sent:
            given[each["dtype"]] += each["count"]
        for each in expected:
            taken[each["dtype"]] += each["count"]
        if given == taken:
            return None
        source, who = self.history.source, name_ranks(senders) if senders else "any rank"
        send = next((each for _, each in sent if given[each["dtype"]] > taken[each["dtype"]]), None)
        receive = next((each for each in expected if taken[each["dtype"]] > given[each["dtype"]]), None)
        if send and given.total() > taken.total():
            message = f"{who} sent rank {receiver} {counted(given.total(), 'message')}{at(source(send['stack']))}"
            return f"{message}, and it received {taken.total() or 'none'}", senders, send["stack"]
        assert receive
        place = at(source(receive["stack"]))
        if send is None or given.total() < taken.total():
            message = f"rank {receiver} asked for {counted(taken.total(), 'message')} from {who}{place}"
            return f"{message}, and was sent {given.total() or 'none'}", [receiver], receive["stack"]
        message = f"{who} sent {send['dtype']}{at(source(send['stack']))}, which rank {receiver} received"
        return f"{message} as {receive['dtype']}{place}", sorted({*senders, receiver}), send["stack"]

    def _finding(
        self, job: str, group: Group, message: str, ranks: list[int], stack: Stack, time: float, fix: str
    ) -> Finding:
        nodes = nodes_of(self.history.actor(group.members[rank].entered) for rank in ranks if rank in group.members)
        source = self.history.source(stack)
        return Finding(kind=KIND, job=job, message=message, ranks=ranks, nodes=nodes, source=source, time=time, fix=fix)
