"""What one rank did before another, as far as their collectives, messages and locks make sure of it.

Where the evidence is coarse it errs towards order, since a missing order is what a finding rests on.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Literal, NamedTuple

from distlab.history.collectives import CallLog, call_logs
from distlab.history.coverage import losses, was_recorded
from distlab.history.history import History
from distlab.history.roster import Actor
from distlab.protocol.events import (
    CallsReported,
    Collective,
    CollectivesFolded,
    Dialled,
    Exchanged,
    FileLocked,
    Listened,
    ProcessEvent,
    Snapshot,
)


class Moment(NamedTuple):
    actor: Actor
    time: float


class _Meeting(NamedTuple):
    group: Hashable
    sequence: int


class _Mark(NamedTuple):
    time: float
    way: Literal["sent", "met", "received"]
    actor: Actor
    channel: Hashable


def _turn(mark: _Mark) -> tuple[float, bool]:
    return mark.time, mark.way == "received"


def _meetings(group: Hashable, actor: Actor, log: CallLog, start: float, end: float) -> Iterator[_Mark]:
    for index in range(bisect_left(log.times, start), bisect_left(log.times, end)):
        yield _Mark(log.times[index], "met", actor, _Meeting(group, log.sequences[index]))


class Order:
    def __init__(self, history: History, handovers: Iterable[tuple[Moment, Moment]] = ()) -> None:
        """`handovers` are further pairs of moments, of which the second is known to follow the first."""
        self._history = history
        self._marks: list[_Mark] = []
        self._logs: dict[Hashable, list[tuple[Actor, CallLog]]] = defaultdict(list)
        """By their groups. A long run has too many collectives to keep a mark for each."""
        self._logs_of: dict[Actor, list[CallLog]] = defaultdict(list)
        self._blind: dict[Actor, list[tuple[float, float]]] = defaultdict(list)
        """The spans in which an actor may have talked to others unseen."""
        self.was_in_doubt = False
        """Whether a gap in the history has decided an answer of `is_unordered`."""
        self._is_recorded = was_recorded(history, Exchanged)
        for earlier, later in handovers:
            self._hand_over(earlier, later)
        self._add_processes()
        self._add_collectives()
        self._add_messages()
        self._add_connections()
        self._add_locks()
        self._marks.sort(key=_turn)
        self._times = [mark.time for mark in self._marks]
        self._exchange_times: dict[Actor, list[float]] = defaultdict(list)
        for mark in (each for each in self._marks if not isinstance(each.channel, Moment)):
            self._exchange_times[mark.actor].append(mark.time)

    def moment(self, event: ProcessEvent) -> Moment:
        return Moment(self._history.actor(event), event.time)

    def is_before(self, earlier: Moment, later: Moment, *, from_that_instant: bool = False) -> bool:
        """Whether something that the first did after its moment reached the second before its own."""
        if earlier.actor == later.actor:
            return earlier.time <= later.time
        since = earlier.time if from_that_instant else math.nextafter(earlier.time, math.inf)
        informed, carrying = {earlier.actor: since}, set[Hashable]()
        for time, way, actor, channel in self._marks_between(since, later.time):
            if isinstance(channel, Moment):
                if informed.get(channel.actor, math.inf) <= channel.time:
                    informed.setdefault(actor, time)
            elif actor not in informed:
                if way != "sent" and channel in carrying:
                    informed[actor] = time
            elif way != "received" and channel not in carrying:
                carrying.add(channel)
                for member in self._waiting_in(channel, time) if isinstance(channel, _Meeting) else ():
                    informed.setdefault(member, time)
            if later.actor in informed:
                return True
        return False

    def _marks_between(self, start: float, end: float) -> Iterator[_Mark]:
        indices = range(bisect_left(self._times, start), bisect_left(self._times, end))
        meetings = [_meetings(group, *each, start, end) for group, logs in self._logs.items() for each in logs]
        return heapq.merge(map(self._marks.__getitem__, indices), *meetings, key=_turn)

    def _waiting_in(self, meeting: _Meeting, time: float) -> Iterator[Actor]:
        for actor, log in self._logs[meeting.group]:
            if (index := log.index_of(meeting.sequence)) is not None and log.times[index] <= time:
                yield actor

    def next_collective(self, event: ProcessEvent) -> Collective | None:
        process, time = event.process, event.time
        logs = (log for log in self._logs_of[self._history.roster.actor(process)] if log.process == process)
        calls = (log.call(index) for log in logs if (index := bisect_right(log.times, time)) < len(log))
        return min(calls, key=lambda call: call.time, default=None)

    def is_seen(self, earlier: Moment, later: Moment) -> bool:
        """Whether all that could order two moments is in the history."""
        spans = (*self._blind.get(earlier.actor, ()), *self._blind.get(later.actor, ()))
        return self._is_recorded and not any(start <= later.time and earlier.time <= end for start, end in spans)

    def is_unordered(self, earlier: Moment, later: Moment, *, from_that_instant: bool = False) -> bool:
        """Whether it is certain that the two could have come the other way round."""
        if not self.is_seen(earlier, later):
            self.was_in_doubt = self.was_in_doubt or not self.is_before(earlier, later)
            return False
        return not self.is_before(earlier, later, from_that_instant=from_that_instant)

    def has_exchanged(self, actor: Actor, start: float, end: float) -> bool:
        """Whether an actor sent a message or entered a collective between two times."""
        series: list[Sequence[float]] = [self._exchange_times.get(actor, []), *(x.times for x in self._logs_of[actor])]
        return any(bisect_right(times, start) < bisect_left(times, end) for times in series)

    def _hand_over(self, earlier: Moment, later: Moment) -> None:
        """It has one mark, which names its origin. So a search need not pass every file that a rank has handed over."""
        if earlier.actor != later.actor:
            self._marks.append(_Mark(max(earlier.time, later.time), "received", later.actor, earlier))

    def _add_processes(self) -> None:
        roster = self._history.roster
        for process in roster.processes.values():
            actor = roster.actor(process.id)
            if process.parent:
                parent = roster.actor(process.parent.id)
                self._hand_over(Moment(parent, process.started), Moment(actor, process.started))
                self._hand_over(Moment(actor, process.ended), Moment(parent, process.ended))
            if process.joining and process.joined:
                self._marks.append(_Mark(process.joining.time, "sent", actor, ("join", actor.job)))
                self._marks.append(_Mark(process.joined.time, "received", actor, ("join", actor.job)))
            if process.is_pooled:
                self._blind[actor].append((0, math.inf))

    def _add_collectives(self) -> None:
        history = self._history
        by_process: dict[str, list[CallLog]] = defaultdict(list)
        for log in call_logs(history):
            actor = history.roster.actor(log.process)
            self._logs[actor.cohort, log.group].append((actor, log))
            self._logs_of[actor].append(log)
            by_process[log.process].append(log)
        lost = {loss.cause for loss in losses(history, [Collective, CollectivesFolded])}
        asked = {snapshot.process for snapshot in history.of(Snapshot)}
        reported_at = {each.process: each.time for each in history.of(CallsReported)}
        says_when_done = was_recorded(history, CallsReported)
        for process in history.roster.processes.values():
            if process.joining is None:
                continue
            spans, logs = self._blind[history.roster.actor(process.id)], by_process[process.id]
            for log in logs if lost else ():
                calls = pairwise(chain([(0.0, 0)], zip(log.times, log.sequences, strict=True)))
                spans += [(start, end) for (start, one), (end, two) in calls if two > one + 1]
            # A process reports its collectives now and then, and a last time only if it ends in good order.
            told_as_it_raised = process.raised and (
                not says_when_done or reported_at.get(process.id, 0) >= process.raised.time
            )
            has_told_all = process.is_finishing or told_as_it_raised or process.id in asked
            if lost - {"overflow"} or not has_told_all:
                spans.append((max((log.times[-1] for log in logs), default=process.joining.time), math.inf))

    def _add_messages(self) -> None:
        history = self._history
        speakers: dict[str, set[str]] = defaultdict(set)
        for message in history.of(Exchanged):
            speakers[message.channel].add(message.process)
        for message in history.of(Exchanged):
            actor = history.actor(message)
            if message.way == "unseen":
                self._blind[actor].append((message.time, math.inf))
            elif len(speakers[message.channel]) == 1:
                # The other side is no Python, such as a database through which the ranks talk.
                self._blind[actor].append((message.time, message.time))
            else:
                self._marks.append(_Mark(message.time, message.way, actor, message.channel))
        for loss in losses(history, [Exchanged]):
            since = max((each.time for each in history.of(Exchanged)), default=0) if loss.cause == "limit" else 0
            for process in history.roster.processes:
                self._blind[history.roster.actor(process)].append((since, math.inf))

    def _add_connections(self) -> None:
        history = self._history
        listeners: dict[int, list[Listened]] = defaultdict(list)
        for listener in history.of(Listened):
            listeners[listener.port].append(listener)
        heard = {message.process for message in history.of(Exchanged)}
        for dial in history.of(Dialled):
            node = history.node_at(dial.address) or dial.node
            answering = [each for each in listeners[dial.port] if each.node == node and each.time <= dial.time]
            if dial.outcome != "connected" or not answering:
                continue
            ends = (self.moment(dial), Moment(history.actor(answering[-1]), dial.time))
            self._hand_over(*ends)
            self._hand_over(Moment(ends[1].actor, answering[-1].time), ends[0])
            process = history.roster.processes[dial.process]
            if ends[0].actor != ends[1].actor and process.joining is None and process.id not in heard:
                # What goes over this connection is written in native code.
                for actor, time in ends:
                    self._blind[actor].append((time, math.inf))

    def _add_locks(self) -> None:
        holders: dict[tuple[str, str], set[Actor]] = defaultdict(set)
        for lock in self._history.of(FileLocked) if self._is_recorded else ():
            actor, channel = self._history.actor(lock), (self._history.disk(lock.node, lock.path), lock.path)
            # Whoever had it before has let it go by now, though closing the file does that unseen.
            for holder in holders[channel] & {actor} if lock.is_released else holders[channel] - {actor}:
                self._marks.append(_Mark(lock.time, "sent", holder, channel))
            if lock.is_released:
                holders[channel].discard(actor)
            else:
                holders[channel] = {actor}
                self._marks.append(_Mark(lock.time, "received", actor, channel))
