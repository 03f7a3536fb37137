"""Puts the times that nodes give on the run's one clock."""

from __future__ import annotations

import math
import time
from collections import Counter
from functools import partial

from distlab.base.errors import LabError
from distlab.cluster.connection import Connection
from distlab.execution.recorder import Recorder
from distlab.protocol.events import ClockMoved
from distlab.protocol.requests import Clock, CompareClocks, ReadClock
from distlab.runtimes.base import NodeLost

_FIRST_READINGS = 8
_READ_EVERY_S = 1.0
MOST_UNANSWERED, MOST_CUT_OFF = 45, 8
# A network policy may take a moment to let new pods through.
_TIME_TO_MEET_S = 30


def share_one_clock(recorder: Recorder, nodes: tuple[str, ...], asked_at: float, reading: float) -> None:
    """For nodes on one machine. If that is not the lab's, its clock is read once and assumed to keep pace."""
    if not asked_at <= reading <= time.monotonic():
        recorder.clock_leads = dict.fromkeys(nodes, reading - (asked_at + time.monotonic()) / 2)


class SeparateClocks:
    """For nodes on several machines. The first node's clock is the run's, and the others and the lab's follow it."""

    def __init__(self, connection: Connection, recorder: Recorder, addresses: dict[str, str]) -> None:
        self._connection = connection
        self._recorder = recorder
        self._nodes = list(addresses)
        self._first, *others = self._nodes
        first = connection.ask(self._first, CompareClocks())
        replies = connection.ask_all(others, CompareClocks(address=addresses[self._first], port=first.port))
        # Nodes that read one clock go by one measurement, so that the order of their events is exact.
        by_identity: dict[str, list[str]] = {first.identity: [self._first]}
        for node in others:
            by_identity.setdefault(replies[node].identity, []).append(node)
        self._measuring_for = {nodes[0]: nodes for nodes in by_identity.values()}
        leads = self._await_leads()
        self._first_leads = {node: leads[each] for each, nodes in self._measuring_for.items() for node in nodes}
        self._leads = dict(self._first_leads)
        self._over_the_lab = self._measure_first_node()
        recorder.clock_leads = {node: self._over_the_lab + lead for node, lead in self._leads.items()}
        self._unanswered, self._times_cut_off = Counter[str](), Counter[str]()
        self._read_at = time.monotonic()

    def _await_leads(self) -> dict[str, float]:
        deadline = time.monotonic() + _TIME_TO_MEET_S
        while True:
            replies = self._connection.ask_all(self._nodes, ReadClock())
            if not (cut_off := [node for node, reply in replies.items() if reply.lead is None]):
                return {node: reply.lead or 0.0 for node, reply in replies.items()}
            if time.monotonic() > deadline:
                raise LabError(
                    f"no packet passed between {self._first} and {', '.join(cut_off)} for {_TIME_TO_MEET_S} s; "
                    "the cluster's network must let the nodes reach each other on every port, by TCP and UDP"
                )
            self._connection.pump(0.02)

    def _measure_first_node(self) -> float:
        least, most = -math.inf, math.inf
        for _ in range(_FIRST_READINGS):
            asked_at = time.monotonic()
            reading = self._connection.ask(self._first, ReadClock()).monotonic
            least, most = max(least, reading - time.monotonic()), min(most, reading - asked_at)
        return (least + most) / 2

    def advance(self) -> None:
        """Clocks drift, so they are read again and again. That also shows a machine that has silently gone."""
        if (now := time.monotonic()) - self._read_at < _READ_EVERY_S:
            return
        self._read_at = now
        # Readings are counted, and not seconds, since the lab itself may have been stopped for a while.
        if silent := [node for node in self._nodes if self._unanswered[node] >= MOST_UNANSWERED]:
            raise NodeLost(
                f"the agent of {', '.join(silent)} did not answer for {MOST_UNANSWERED * _READ_EVERY_S:g} s; "
                "its machine is down, or the stream to it was dropped"
            )
        if cut_off := [node for node in self._nodes if self._times_cut_off[node] >= MOST_CUT_OFF]:
            raise NodeLost(f"the cluster's network passes no packet between {self._first} and {', '.join(cut_off)}")
        for node in self._nodes:
            self._unanswered[node] += 1
            self._connection.tell(node, ReadClock(), then=partial(self._on_reading, node, now))

    def _on_reading(self, node: str, asked_at: float, reply: Clock) -> None:
        self._unanswered[node] = 0
        # A first node that is only busy does not answer the lab either.
        is_cut_off = reply.is_cut_off and self._unanswered[self._first] <= 1
        self._times_cut_off[node] = self._times_cut_off[node] + 1 if is_cut_off else 0
        recorder = self._recorder
        if node == self._first:
            least, most = (reply.monotonic - each - self._over_the_lab for each in (time.monotonic(), asked_at))
            recorder.own_correction = min(max(recorder.own_correction, least), most)
        elif node in self._measuring_for and reply.lead is not None and reply.lead != self._leads[node]:
            self._leads[node] = reply.lead
            # The node has sent nothing later than this reply, so no time that is already recorded changes.
            start = reply.monotonic - recorder.lead_of(node)
            for each in self._measuring_for[node]:
                recorder.add(ClockMoved(on=each, start=start, correction=self._first_leads[node] - reply.lead))
