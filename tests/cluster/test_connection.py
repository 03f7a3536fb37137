import socket

import pytest
from distlab.base.errors import LabError
from distlab.cluster.connection import Connection
from distlab.runtimes import sockets


def test_an_agent_that_reads_nothing_ends_the_run_instead_of_holding_it(monkeypatch):
    monkeypatch.setattr(sockets, "WRITE_PATIENCE_S", 0.1)
    ours, theirs = socket.socketpair()
    connection = Connection({"node0": sockets.SocketStream(ours)})
    with ours, theirs, pytest.raises(LabError, match="the agent of node0 took nothing"):
        connection.ask("node0", "put", bytes(16 << 20))
