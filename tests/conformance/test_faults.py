"""Each fault's effect and its healing, seen from inside the nodes on both runtimes."""

import os
import textwrap

import pytest
from distlab.base.errors import ScenarioError
from distlab.protocol.events import FaultFired, FaultHealed

# A fault starts a moment after its trigger, so jobs watch for its effect instead of timing it.
WATCHING = """
import socket, threading, time

def until(holds, patience=60):
    deadline = time.monotonic() + patience
    while not (answer := holds()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return answer

def serve_echoes():
    echo = socket.socket(type=socket.SOCK_DGRAM)
    echo.bind(("", 7000))
    threading.Thread(target=lambda: [echo.sendto(*echo.recvfrom(99)) for _ in iter(int, 1)], daemon=True).start()

def echo_seconds(host, patience=0.5):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(patience)
        began = time.monotonic()
        client.sendto(b"?", (host, 7000))
        try:
            client.recv(99)
        except TimeoutError:
            return None
        return time.monotonic() - began
"""


@pytest.fixture
def project(project_on_each_runtime):
    project_on_each_runtime.write("watching.py", WATCHING)
    return project_on_each_runtime


def run_with(project, fault, body, **options):
    run = project.job(
        "\n        from watching import *" + body, set={"faults": [{"when": {"output": "now"}, **fault}]}, **options
    )
    assert len(run.events(FaultFired)) == 1, repr(run)
    return run


def assert_healed(run):
    run.assert_passed()
    assert len(run.events(FaultHealed)) == 1


def test_kill_takes_a_rank_with_its_descendants(project):
    run = run_with(project, {"kill": {"rank": 1}}, """
        if RANK == 1:
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            write("/tmp/pids.new", f"{os.getpid()} {child.pid}")
            os.rename("/tmp/pids.new", "/tmp/pids")
        barrier()
        if RANK == 1:
            print("now")
            child.wait()
        if RANK == 0:
            until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in open("/tmp/pids").read().split()))
    """, ranks_per_node=2).assert_clean()  # fmt: skip
    assert run.events(FaultFired)[0].effect == "killed 2 processes"


@pytest.mark.parametrize("fault", [{"restart": {"node": "node1"}}, {"kill": {"node": "node1"}, "for": 0.5}])
def test_a_node_comes_back_with_its_disk_and_without_its_memory(project, fault):
    run = run_with(project, fault, """
        if RANK == 1 and not os.path.exists("kept"):
            write("kept")
            write("/dev/shm/lost")
            print("now")
            time.sleep(600)
        tell(memory=os.listdir("/dev/shm"))
        barrier()
    """)  # fmt: skip
    assert_healed(run)
    logs = "".join(log.read_text() for log in sorted(run.folder.logs.glob("*.rank1*.log")))
    assert logs.count("now") == 1 and logs.count('"memory": []') == 1


@pytest.mark.parametrize("target", [{"rank": 1}, {"node": "node1"}])
def test_pause_stops_and_resumes(project, target):
    run = run_with(project, {"pause": target, "for": 2}, """
        barrier()
        if RANK == 1:
            ticks = [time.monotonic()]
            print("now")
            until(lambda: ticks.append(time.monotonic()) or ticks[-1] - ticks[-2] > 1.5)
        barrier()
    """)  # fmt: skip
    assert_healed(run)


def test_partition_cuts_only_between_its_groups(project):
    run = run_with(project, {"partition": [["node0", "node1"], ["node2"]], "for": 4}, """
        serve_echoes()
        barrier()
        if RANK == 0:
            until(lambda: echo_seconds("node2"))
            print("now")
            until(lambda: not echo_seconds("node2") and echo_seconds("node1") and not echo_seconds("node2"))
            until(lambda: echo_seconds("node2"))
        barrier()
    """, nodes=3)  # fmt: skip
    assert_healed(run)


def test_loss_drops_a_share_of_packets(project):
    run = run_with(project, {"loss": {"node": "node1", "percent": 30}, "for": 4}, """
        def share_answered():
            with socket.socket(type=socket.SOCK_DGRAM) as client:
                client.settimeout(0.5)
                for _ in range(100):
                    client.sendto(b"?", ("node1", 7000))
                answers = 0
                try:
                    while answers < 100:
                        answers += bool(client.recv(99))
                except TimeoutError:
                    pass
                return answers / 100

        serve_echoes()
        barrier()
        if RANK == 0:
            until(lambda: share_answered() == 1)
            print("now")
            until(lambda: 0.3 < share_answered() < 0.7)
            until(lambda: share_answered() == 1)
        barrier()
    """)  # fmt: skip
    assert_healed(run)


def test_delay_holds_packets_back(project):
    run = run_with(project, {"delay": {"node": "node1", "ms": 700}, "for": 4}, """
        serve_echoes()
        barrier()
        if RANK == 0:
            until(lambda: echo_seconds("node1"))
            print("now")
            until(lambda: all(echo_seconds("node1", 30) >= 0.7 for _ in range(2)))
            until(lambda: echo_seconds("node1", 30) < 0.7)
        barrier()
    """)  # fmt: skip
    assert_healed(run)


def test_bandwidth_limits_a_transfer(project):
    run = run_with(project, {"bandwidth": {"node": "node1", "mbit": 8}, "for": 5}, """
        def seconds_for_a_megabyte():
            with dial("node1", 7000) as link:
                began = time.monotonic()
                link.sendall(bytes(1_000_000))
                link.shutdown(socket.SHUT_WR)
                link.recv(1)
                return time.monotonic() - began

        def drain(server):
            while True:
                with server.accept()[0] as link:
                    while link.recv(1 << 20):
                        pass

        threading.Thread(target=drain, args=[socket.create_server(("", 7000))], daemon=True).start()
        barrier()
        if RANK == 0:
            print("now")
            until(lambda: seconds_for_a_megabyte() >= 1)
            until(lambda: seconds_for_a_megabyte() < 1)
        barrier()
    """)  # fmt: skip
    assert_healed(run)


def test_a_full_disk_refuses_new_files_and_writes_to_open_ones(project):
    run = run_with(project, {"disk-full": {"node": "node1"}, "for": 4}, """
        def error_of(action):
            try:
                action()
            except OSError as error:
                return error.errno

        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if RANK == 1:
            print("now")
            until(lambda: error_of(lambda: os.write(log, b"x")) == 28)
        barrier()
        tell(new_file=error_of(lambda: write(f"new{RANK}")))
        until(lambda: error_of(lambda: os.write(log, b"x")) is None)
    """)  # fmt: skip
    assert_healed(run)
    assert (run.facts(0), run.facts(1)) == ({"new_file": None}, {"new_file": 28})


@pytest.mark.parametrize("when", [{"file": "out/*.pt"}, {"after": 0.5}, {"output": "step 2", "rank": 1}])
def test_each_kind_of_trigger_fires(project, when):
    run = project.job(
        """
        barrier()
        if RANK == 1:
            write("out/model.pt")
            print("step 2")
            time.sleep(600)
        """,
        set={"faults": [{"kill": {"rank": 1}, "when": when}]},
        independent=True,
    )
    assert [fault.target for fault in run.events(FaultFired)] == ["rank 1 (node1)"], repr(run)


def test_a_fault_that_never_fires_is_unknown(project):
    run = project.job("barrier()", set={"faults": [{"kill": {"rank": 1}, "when": {"output": "never"}}]})
    assert "never fired" in run.unknown()


@pytest.mark.parametrize("target", [{"rank": 5}, {"node": "node5"}, {"rank": 0, "job": "job5"}])
def test_a_fault_on_what_does_not_exist_is_refused(project, target):
    with pytest.raises(ScenarioError, match="5"):
        project.job("barrier()", set={"faults": [{"kill": target}]})


def test_nothing_outside_the_nodes_changes(project):
    """The caller's own interfaces and routes are the same during a run full of disturbances as before it."""
    script = project.write("look.py", "")
    seen = []

    def own_network():
        with open("/proc/net/route") as routes:
            return [line.split()[:3] for line in routes if not line.startswith(("br-", "docker"))], os.uname()

    before = own_network()
    faults = [{"partition": [["node0"], ["node1"]]}, {"loss": {}}, {"delay": {}}, {"bandwidth": {}}, {"disk-full": {}}]
    project.after_jobs = lambda stage: seen.append((own_network(), script.write_text("the disk has room")))
    conditions = ["firewall", "nat", "second-nic", "no-dns", "busy-ports"]
    run = project.job("time.sleep(0.5)", set={"faults": faults}, condition=conditions, independent=True)
    assert len(run.assert_passed().events(FaultFired)) == 5
    assert seen == [(before, 17)]


def test_the_seed_decides_which_packets_are_lost(project):
    body = """
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
            udp.bind(("", 7000))
            RANK and write("meeting/ready")
            while not os.path.exists("meeting/ready"):
                time.sleep(0.01)
            for number in range(0 if RANK else 64):
                udp.sendto(bytes([number]), ("node1", 7000))
                time.sleep(0.002)
            udp.settimeout(1)
            got = []
            while RANK:
                try:
                    got += udp.recv(1)
                except TimeoutError:
                    break
            tell(got=got)
    """
    # The ranks start late, so the loss has begun before the first packet.
    options = {"shared": ["meeting"], "independent": True, "set": {"faults": [{"loss": {"percent": 50}}]}}
    first, again, other = (
        project.job(f"time.sleep(0.2)\n{textwrap.dedent(body)}", seed=seed, **options).facts(1)["got"]
        for seed in (1, 1, 2)
    )
    assert 0 < len(first) < 64 and first == again != other
