import socket
import threading

import pytest
from distlab.base.errors import LabError
from distlab.cluster import connection as connecting
from distlab.cluster.connection import Connection
from distlab.protocol import wire
from distlab.protocol.events import EvidenceLost, Joined
from distlab.protocol.reports import Output
from distlab.protocol.requests import PutFile, Reset
from distlab.runtimes import sockets


def test_an_agent_that_reads_nothing_ends_the_run_instead_of_holding_it(monkeypatch):
    monkeypatch.setattr(sockets, "WRITE_PATIENCE_S", 0.1)
    ours, theirs = socket.socketpair()
    connection = Connection({"node0": sockets.SocketStream(ours)})
    with ours, theirs, pytest.raises(LabError, match="the agent of node0 took nothing"):
        connection.ask("node0", PutFile(path="/big", mode=0, mtime_ns=0, payload=bytes(16 << 20)))


def test_a_silent_agent_times_out_while_another_node_keeps_printing(monkeypatch):
    monkeypatch.setattr(connecting, "SILENCE_S", 0.3)
    (silent, its_agent), (talking, printer) = socket.socketpair(), socket.socketpair()
    connection = Connection({"node0": sockets.SocketStream(silent), "node1": sockets.SocketStream(talking)})
    heard, is_over = [], threading.Event()
    connection.handlers.append(lambda node, _: heard.append(node))

    def keep_printing():
        while not is_over.wait(0.01):
            printer.sendall(wire.encode(Output(process="node1:1", payload=b"step\n")))

    thread = threading.Thread(target=keep_printing)
    thread.start()
    with silent, its_agent, talking, printer:
        try:
            with pytest.raises(LabError, match="the agent of node0 did not answer `reset`"):
                connection.ask("node0", Reset())
        finally:
            is_over.set()
            thread.join()
    assert set(heard) == {"node1"}


@pytest.mark.parametrize(
    ("tag", "fields", "told"),
    [
        ("joyned", {}, "no one declared the kind 'joyned'"),
        ("joined", {"rank": 0, "world": 2, "size": 2}, "joined has no field 'size'"),
        ("joined", {"rank": 0}, "joined lacks its field 'world'"),
    ],
)
def test_an_event_that_cannot_be_read_is_recorded_as_lost(tag, fields, told):
    ours, theirs = socket.socketpair()
    connection, heard = Connection({"node0": sockets.SocketStream(ours)}), []
    connection.handlers.append(lambda _, message: heard.append(message))
    with ours, theirs:
        theirs.sendall(wire.encode_fields(tag, fields) + wire.encode(Joined(rank=1, world=2)))
        while len(heard) < 2:
            connection.pump(10)
    assert isinstance(heard[0], EvidenceLost) and heard[0].evidence == [tag] and told in heard[0].detail
    assert heard[1] == Joined(rank=1, world=2)
