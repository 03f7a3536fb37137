"""Each condition's effect, seen from inside the nodes on each runtime."""

import re

import pytest
from distlab.base.errors import ScenarioError
from distlab.cluster import conditions
from distlab.protocol.events import Identified, JobEnded

REACHES = """
def reaches(host, port, patience=1.0):
    try:
        socket.create_connection((host, port), timeout=patience).close()
        return True
    except OSError:
        return False
"""


@pytest.fixture
def project(project_on_each_runtime):
    return project_on_each_runtime


def test_shared_disk_and_slow_disk(project):
    run = project.job(
        """
        began = time.monotonic()
        write(f"out/{RANK}.txt")
        tell(seconds=time.monotonic() - began)
        barrier()
        tell(seen=sorted(os.listdir("out")))
        """,
        condition=["shared-disk", "slow-disk: {rank: 1, seconds: 1.5}"],
    ).assert_clean()
    assert run.facts(0)["seen"] == run.facts(1)["seen"] == ["0.txt", "1.txt"]
    assert run.facts(1)["seconds"] >= 1.5


def test_a_slow_disk_may_give_way_once_the_other_ranks_wait_for_good(project):
    run = project.torch_job(
        """
        def save(name):
            if RANK == 0:
                write(f"out/{name}")

        dist.init_process_group("gloo")
        save("awaited")
        dist.barrier()
        save("raced")
        if RANK == 1:
            time.sleep(1)
            tell(is_there=os.path.exists("out/raced"))
        dist.barrier()
        """,
        condition=["shared-disk", "slow-disk: {seconds: 600, until_others_wait: true}"],
    )
    assert run.events(JobEnded)[0].how == "finished" and not run.facts(1)["is_there"], repr(run)


def test_port_thief_and_busy_ports(project):
    run = project.job(
        """
        def is_free(port):
            try:
                socket.create_server(("", port)).close()
                return True
            except OSError:
                return False

        with socket.socket() as probe:
            probe.bind(("", 0))
            found = probe.getsockname()[1]
        with socket.create_server(("", 0)) as server:
            used = server.getsockname()[1]
            with socket.create_connection(("127.0.0.1", used)):
                accepted = server.accept()[0]
            accepted.close()
        tell(probed=is_free(found), used=is_free(used), default=is_free(29500), named=is_free(8788))
        barrier()
        """,
        condition=["port-thief", "busy-ports", "busy-ports: {ports: [8788], node: node1}"],
    ).assert_clean()
    assert run.facts(0) == {"probed": False, "used": True, "default": False, "named": True}
    assert run.facts(1) == {"probed": False, "used": True, "default": False, "named": False}


def test_firewall_lets_only_its_ports_through(project):
    project.write("reach.py", "import socket" + REACHES)
    run = project.job(
        """
        from reach import reaches
        servers = [socket.create_server(("", port)) for port in (7000, 7001)]
        barrier()
        peer = f"node{1 - RANK}"
        tell(open=reaches(peer, 7000, 30), closed=reaches(peer, 7001), own=reaches(NODE, 7001, 30))
        barrier()
        """,
        condition=["firewall: [29400, 6990-7000]"],
    ).assert_clean()
    assert run.facts(0) == run.facts(1) == {"open": True, "closed": False, "own": True}


def test_a_node_behind_nat_dials_and_cannot_be_dialled(project):
    project.write("reach.py", "import socket" + REACHES)
    run = project.job(
        """
        from reach import reaches
        server = socket.create_server(("", 7000))
        barrier()
        tell(reaches_peer=reaches("node0", 7000, 30) if RANK else reaches("node1", 7000))
        barrier()
        """,
        condition=["nat"],
    ).assert_clean()
    assert (run.facts(0), run.facts(1)) == ({"reaches_peer": False}, {"reaches_peer": True})


def test_loopback_hostname_and_no_dns(project):
    run = project.job(
        """
        try:
            peer = socket.gethostbyname(f"node{1 - RANK}")
        except socket.gaierror:
            peer = None
        tell(own=socket.gethostbyname(NODE), peer=peer)
        barrier()
        """,
        condition=["loopback-hostname", "no-dns"],
    ).assert_clean()
    assert run.facts(0) == run.facts(1) == {"own": "127.0.1.1", "peer": None}


def test_the_first_of_two_interfaces_reaches_no_peer(project):
    project.write("reach.py", "import socket" + REACHES)
    run = project.job(
        """
        import fcntl
        from reach import reaches

        def address_of(name):
            return socket.inet_ntoa(fcntl.ioctl(socket.socket(), 0x8915, name.encode().ljust(256, b"\\0"))[20:24])

        server = socket.create_server(("", 7000))
        first = next(name for _, name in socket.if_nameindex() if name.startswith("eth"))
        write(f"data/{RANK}", json.dumps([address_of("eth0"), address_of("eth1")]))
        barrier()
        dead, live = json.load(open(f"data/{1 - RANK}"))
        tell(first=first, by_first=reaches(dead, 7000), by_second=reaches(live, 7000, 30))
        barrier()
        """,
        condition=["second-nic"],
        shared=["data"],
    ).assert_clean()
    assert run.facts(0) == run.facts(1) == {"first": "eth0", "by_first": False, "by_second": True}


def test_shuffled_ranks_late_node_and_clock_skew(project):
    run = project.job(
        """
        time.sleep(0.01)
        barrier()
        child = float(subprocess.check_output(["date", "+%s.%N"]))
        tell(node=NODE, wall=time.time(), childs_wall=child)
        """,
        condition=["shuffled-ranks", "late-node: {seconds: 1.5}", "clock-skew: {seconds: 1000}"],
    ).assert_clean()
    on_node1, on_node0 = run.facts(0), run.facts(1)
    assert (on_node1["node"], on_node0["node"]) == ("node1", "node0")
    assert next(each.time for each in run.events(Identified) if each.node == "node1") >= 1.5
    for clock in ("wall", "childs_wall"):
        assert on_node1[clock] - on_node0[clock] == pytest.approx(1000, abs=20)


def test_a_late_node_outlasts_a_warm_ranks_short_timeout(project):
    body = "import datetime\ndist.init_process_group('gloo', timeout=datetime.timedelta(seconds=0.5))"
    assert project.torch_job(body, condition=["late-node: {node: node0, seconds: 3}"]).verdict == "fail"


def test_a_node_with_a_skewed_clock_starts_warm(project):
    body = "is_warm = 'torch' in sys.modules\ntime.sleep(0.01)\nbarrier()\ntell(wall=time.time(), is_warm=is_warm)"
    run = project.job(body, warm=True, condition=["clock-skew: {seconds: 1000}"]).assert_clean()
    assert run.facts(0)["is_warm"] and run.facts(1)["is_warm"]
    assert run.facts(1)["wall"] - run.facts(0)["wall"] == pytest.approx(1000, abs=20)


def test_clock_skew_without_libfaketime_is_unknown(project, monkeypatch):
    monkeypatch.setattr(conditions, "_FAKETIME", ())
    plain = {"image": project.image_without_faketime()} if project.runtime == "kubernetes" else {}
    assert re.search("apt-get install.* libfaketime", project.job("", condition=["clock-skew"], **plain).unknown())


@pytest.mark.parametrize("condition", ["nat: [node7]", "slow-disk: {rank: 9}", "slow-disk: {job: other}"])
def test_a_condition_on_what_does_not_exist_is_refused(project, condition):
    with pytest.raises(ScenarioError, match=r"node7|9|other"):
        project.job("barrier()", condition=[condition])
