"""Findings about ports and names: each bug planted, and its cure."""

import pytest


@pytest.fixture
def project(cold_and_warm):
    return cold_and_warm


def test_two_ranks_of_a_node_want_one_port(project):
    body = """
        barrier()
        if LOCAL_RANK == 0:
            server = socket.create_server(("", 8000))
        barrier()
        if RANK == 3:
            server = socket.create_server(("", {port}))
        barrier()
    """
    finding = project.job(body.format(port="8000 + 0"), ranks_per_node=2).only("port-in-use", [3])
    assert (finding.port, finding.source) == (8000, project.line_of("8000 + 0"))
    assert "rank 2" in finding.message
    project.job(body.format(port=8001), ranks_per_node=2).assert_clean()


def test_a_failed_bind_that_the_job_recovers_from_is_no_finding(project):
    project.job(
        """
        try:
            server = socket.create_server(("", 8000))
        except OSError:
            server = socket.create_server(("", 8001))
        barrier()
        """,
        condition=["busy-ports: [8000]"],
    ).assert_clean()


def test_a_later_failure_is_not_blamed_on_a_bind_that_was_recovered_from(project):
    project.job(
        """
        try:
            server = socket.create_server(("", 8000))
        except OSError:
            server = socket.create_server(("", 0))
        barrier()
        assert RANK == 0
        """,
        condition=["busy-ports: [8000]"],
    ).only("rank-failed", [1])


def test_a_port_found_free_and_let_go_is_a_race_under_the_thief(project):
    body = """
        if RANK == 1:
            with socket.socket() as probe:
                probe.bind(("", 0))
                port = probe.getsockname()[1]
            server = socket.create_server(("", port))
        barrier()
    """
    project.job(body, set={"checks.ports.allowed": [29400]}).assert_clean()
    finding = project.job(body, condition=["port-thief"]).only("port-race", [1])
    assert project.line_of("probe.bind") in finding.evidence[0]
    project.job('server = socket.create_server(("", 0))\nbarrier()', condition=["port-thief"]).assert_clean()


def test_a_fixed_port_outside_the_list_is_not_allowed(project):
    body = 'server = socket.create_server(("", {port} * RANK))\nbarrier()'
    allowed = {"checks.ports.allowed": [29400, "7000-7009"]}
    finding = project.job(body.format(port=6006), set=allowed).only("port-not-allowed", [1])
    assert (finding.port, finding.source) == (6006, project.line_of("6006"))
    project.job(body.format(port=7005), set=allowed).assert_clean()


def test_a_child_that_still_listens_is_a_leak(project):
    body = """
        barrier()
        if RANK == 1:
            server = [sys.executable, "-c", "import socket, time; s = socket.create_server(('', 6006)); time.sleep({})"]
            subprocess.Popen(server, start_new_session=True)
            dial(NODE, 6006)
    """
    assert project.job(body.format(600)).only("port-leak", [1]).port == 6006
    project.job(body.format(1)).assert_clean()


def test_a_child_that_is_still_loading_when_the_job_ends_is_a_leak_too(project):
    loading = "import socket, time\nwhile time.process_time() < 0.3: pass\n"
    project.write("server.py", loading + "server = socket.create_server(('', 6006)); time.sleep(600)")
    body = "barrier()\nRANK and subprocess.Popen([sys.executable, 'server.py'], start_new_session=True)"
    assert project.job(body).only("port-leak", [1]).port == 6006


def test_a_listener_on_loopback_is_named_to_a_rank_of_the_same_node(project):
    body = "server = RANK or socket.create_server(('127.0.0.1', 7000))\nbarrier()\nRANK and dial(NODE, 7000, 0.5)"
    finding = project.job(body + "\nbarrier()", nodes=1, ranks_per_node=2).only("unreachable")
    assert "rank 0 (node0, local rank 0) listens only on 127.0.0.1:7000" in finding.message


@pytest.mark.parametrize(("bind", "host"), [('"127.0.0.1"', "MASTER"), ('""', '"localhost"')])
def test_a_port_that_is_bound_or_advertised_on_loopback(project, bind, host):
    body = """
        if RANK == 0:
            server = socket.create_server(({bind}, 7000))
        barrier()
        if RANK == 1:
            socket.create_connection(({host}, 7000))
        barrier()
    """
    assert project.job(body.format(bind=bind, host=host)).only("loopback-only", [0]).port == 7000
    project.job(body.format(bind='""', host="MASTER")).assert_clean()


@pytest.mark.parametrize(
    ("condition", "host", "why"),
    [
        ("firewall: [29400]", "node0", "the firewall dropped it"),
        ("no-dns", "node0", "could not resolve node0"),
        ("shuffled-ranks", "node0", "listens on that port instead"),
    ],
)
def test_a_peer_that_cannot_be_reached_is_named_with_the_reason(project, condition, host, why):
    body = f"""
        if RANK == 0:
            server = socket.create_server(("", 7000))
        barrier()
        if RANK == 1:
            socket.create_connection(("{host}", 7000), timeout=1.5)
        barrier()
    """
    assert why in project.job(body, condition=[condition]).only("unreachable", [1]).message
    project.job(body).assert_clean()


def test_a_client_that_does_not_wait_for_a_late_node(project):
    # Only victims fail here, and the lab waits `hang_after` for a culprit.
    body = """
        if RANK == 0:
            socket.create_connection(("node1", 7000))
        else:
            socket.create_server(("", 7000)).accept()
    """
    project.job(body, condition=["late-node: {seconds: 3}"], hang_after=4).only("unreachable", [0])
    patient = body.replace('socket.create_connection(("node1", 7000))', 'dial("node1", 7000)')
    project.job(patient, condition=["late-node: {seconds: 1}"]).assert_clean()
