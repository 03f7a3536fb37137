"""Clocks that run at different rates. No machine here has such, so the agents' readings are made up."""

import time
from itertools import pairwise
from types import SimpleNamespace

import pytest
from distlab.execution import clocks, recorder
from distlab.execution.clocks import SeparateClocks
from distlab.history.folder import RunFolder
from distlab.history.progress import Progress
from distlab.protocol.events import ClockMoved, Remark
from distlab.protocol.requests import Clock, ClockPort, CompareClocks
from distlab.runtimes.base import NodeLost

# Each one's offset and rate. NTP may slew a clock by 500 parts in a million.
CLOCKS = {"node0": (-300, 1 + 200e-6), "node1": (100_000, 1 + 220e-6), "node2": (100_000, 1 + 220e-6)}
MEASURING_ERRORS = {"node2": 300e-6}
ONE_WAY_S = 0.002


class Agents:
    def __init__(self):
        self.now, self.handlers, self.silent, self.cut_off = 1000.0, [], (), ()

    def clock_of(self, node):
        offset, rate = CLOCKS[node]
        return offset + rate * self.now

    def ask(self, node, request):
        if isinstance(request, CompareClocks):
            return ClockPort(port=1, identity=str(CLOCKS[node]))
        self.now += ONE_WAY_S
        lead = self.clock_of(node) - self.clock_of("node0") + MEASURING_ERRORS.get(node, 0)
        reply = Clock(monotonic=self.clock_of(node), lead=lead, is_cut_off=node in self.cut_off)
        self.now += ONE_WAY_S
        return reply

    def ask_all(self, nodes, request):
        return {node: self.ask(node, request) for node in nodes}

    def tell(self, node, request, then):
        node in self.silent or then(self.ask(node, request))


@pytest.fixture
def run(tmp_path, monkeypatch):
    agents = Agents()
    for module in (clocks, recorder):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: agents.now))
    own = recorder.Recorder(RunFolder.create(tmp_path / "run"), SimpleNamespace(mask_event=lambda x: x), Progress())
    own.attach(agents)
    following = SeparateClocks(agents, own, dict.fromkeys(CLOCKS, ""))

    def time_of(node):
        agents.handlers[0](node, event := Remark(time=agents.clock_of(node), kind="now", message=str(time.time_ns())))
        return event.time

    def live(seconds):
        for _ in range(seconds):
            agents.now += 1.01
            following.advance()

    yield SimpleNamespace(agents=agents, recorder=own, time_of=time_of, live=live, folder=RunFolder(tmp_path / "run"))
    own.close()


def test_after_an_hour_the_nodes_and_the_lab_still_agree(run):
    run.live(3600)
    # Left alone, they would be 73 ms and 730 ms apart.
    assert run.time_of("node1") == pytest.approx(run.time_of("node0"), abs=40e-6)
    assert run.time_of("node2") == run.time_of("node1")
    run.recorder.add(own := Remark(kind="own", message=""))
    assert own.time == pytest.approx(run.time_of("node0"), abs=2 * ONE_WAY_S)


def test_times_in_bulk_data_fall_where_the_events_do_in_a_stored_run(run):
    readings, times = [], []
    for _ in range(50):
        run.live(1)
        for _ in range(7):
            run.agents.now += 0.1
            readings.append(run.agents.clock_of("node1"))
            times.append(run.time_of("node1"))
    run.recorder.close()
    history, lead = run.folder.read_history(), run.recorder.lead_of("node1")
    assert history.of(ClockMoved) and all(one < two for one, two in pairwise(times))
    assert [history.drift.after("node1", 0, each - lead) for each in readings] == pytest.approx(times, abs=2e-6)
    assert history.drift.after("node1", times[9], readings[-1] - readings[9]) == pytest.approx(times[-1], abs=2e-6)


def test_a_node_that_stops_answering_is_lost(run):
    run.agents.silent = ["node1"]
    run.live(clocks.MOST_UNANSWERED)
    with pytest.raises(NodeLost, match="node1 did not answer"):
        run.live(1)


def test_a_break_in_the_network_is_told_from_a_first_node_that_is_busy(run):
    run.agents.cut_off, run.agents.silent = ["node1"], ["node0"]
    run.live(3 * clocks.MOST_CUT_OFF)
    run.agents.silent = []
    with pytest.raises(NodeLost, match="no packet between node0 and node1"):
        run.live(clocks.MOST_CUT_OFF + 1)
