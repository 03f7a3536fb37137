"""Tells when every live rank of a job has waited for its peers, in one call, for too long."""

from __future__ import annotations

from distlab.history.batch_scripts import is_slurms, only_waits_for_steps
from distlab.history.history import History
from distlab.history.roster import Process
from distlab.protocol.reports import FOR_COORDINATOR


class StallWatch:
    def __init__(self, history: History) -> None:
        self._history = history
        self._waits: dict[str, tuple[str, float, float]] = {}
        """For each waiting process: its token, and when it was first and last heard."""
        self._all_waiting: dict[str, tuple[float, list[Process]]] = {}
        """For each job in which all wait: since when, and who they were at the last look."""

    def note(self, process: str, token: str | None, now: float) -> None:
        earlier = self._waits.pop(process, None)
        if token is not None:
            self._waits[process] = (token, earlier[1] if earlier and earlier[0] == token else now, now)

    def waited_s(self, process: str) -> float:
        """For how long a process has said that it waits in its present call."""
        _, first, last = self._waits.get(process, ("", 0.0, 0.0))
        return last - first

    def restart_clock(self) -> None:
        self._waits.clear()
        self._all_waiting.clear()

    def stalled_for(self, job: str, roots: list[Process], now: float) -> float:
        """How long all have waited at once, by what they said themselves: silence is never taken for waiting."""
        waiting = [self._history.roster.processes[each] for each in self._waits]
        waiting = [process for process in waiting if process.job == job and not process.exit]
        needed = self._who_must_wait(job, roots, waiting) if waiting else []
        if not needed or not all(process in waiting for process in needed) or self._have_all_met(needed):
            self._all_waiting.pop(job, None)
            return 0
        since, waited = self._all_waiting.get(job, (now, []))
        # A rank that has ended may just have released the rest, whose old waits then count for nothing.
        if any(each.joining and each.exit for each in waited):
            since = now
        self._all_waiting[job] = since, needed
        spans = [self._waits[process.id] for process in needed]
        return min(last for _, _, last in spans) - max(since, *(first for _, first, _ in spans))

    def _have_all_met(self, ranks: list[Process]) -> bool:
        """Then they wait only for their coordinator, which may be slow and cannot be asked."""
        tokens = [self._waits[each.id][0] for each in ranks]
        calls = {token.rpartition("#")[0] for token in tokens}
        return len(calls) == 1 and all(token.startswith(FOR_COORDINATOR) for token in tokens)

    def _who_must_wait(self, job: str, roots: list[Process], waiting: list[Process]) -> list[Process]:
        history, roster = self._history, self._history.roster
        live = [each for each in roster.principals(job) if not each.exit]
        members = [each for each in live if each.joining]
        if any(ancestor.role == "worker" for member in members for ancestor in member.lineage()):
            # A driver only waits for its workers, so they alone count.
            return members
        needed = list(members)
        for process in live:
            below = [other for other in live if other is not process and process in other.lineage()]
            if process.joining or below or only_waits_for_steps(history, process, live):
                continue
            # It has started no rank. It counts through whichever of its processes waits, if one does.
            own = [other for other in waiting if process in other.lineage()]
            has_done_its_part = process.role == "launcher" and any(
                rank.exit and rank.exit.status == 0 and process in rank.lineage() for rank in history.ranks_of(job)
            )
            is_daemon = process.role == "launcher" and not own and any(root.role != "launcher" for root in roots)
            if not has_done_its_part and not is_daemon:
                needed += own or [process]
        return needed + self._ranks_to_come(job, live, members)

    def _ranks_to_come(self, job: str, live: list[Process], members: list[Process]) -> list[Process]:
        """Children of a script that starts its own ranks, which may be ranks that have yet to join."""
        history = self._history
        planned, ranks = history.planned_ranks(job), history.ranks_of(job)
        short = {
            starter.node
            for starter in live
            if starter.role == "starter"
            and sum(rank.node == starter.node and bool(rank.joining) for rank in ranks) < len(planned[starter.node])
        }
        ancestors = {ancestor for member in members for ancestor in member.lineage()}
        return [
            process
            for process in (history.roster.processes.values() if short else ())
            if process.job == job and process.node in short and not process.exit and process not in ancestors
            if "python" in "".join(process.argv[:1]) and "resource_tracker" not in "".join(process.argv)
            if not is_slurms(process)
        ]
