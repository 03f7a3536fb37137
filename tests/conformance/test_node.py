"""What a node is, seen from inside. Every runtime must give the same answers."""

import os
import socket
import sys
import threading

import pytest
from distlab.protocol.events import Dialled

POWERS_OVER_THE_NODE = 1 << 12 | 1 << 13 | 1 << 19 | 1 << 21  # NET_ADMIN, NET_RAW, SYS_PTRACE, SYS_ADMIN


@pytest.fixture
def project(project_on_each_runtime):
    return project_on_each_runtime


def test_a_node_has_its_own_identity_and_the_callers_python(project, monkeypatch):
    monkeypatch.setenv("CALLERS_TOKEN", "hunter2-hunter2")
    run = project.job("""
        mine = socket.create_server(("", 7000))
        for path in ("/tmp/mark", "/dev/shm/mark", os.path.expanduser("~/mark")):
            write(path, NODE, "x")
        barrier()
        environments = b""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                environments += open(f"/proc/{pid}/environ", "rb").read()
            except OSError:
                pass
        shm = os.statvfs("/dev/shm")
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        tell(
            node=NODE, pid=os.getpid(), address=socket.gethostbyname(NODE), python=sys.executable, cwd=os.getcwd(),
            home=os.path.expanduser("~"), uid=os.getuid(), sees_token=b"hunter2" in environments,
            peers=[socket.gethostbyname(name) for name in ("node0", "node1")],
            interfaces=sorted(name for _, name in socket.if_nameindex()), shm_gb=shm.f_blocks * shm.f_bsize / 2**30,
            processes=len([name for name in os.listdir("/proc") if name.isdigit()]),
            offline=[os.environ["HF_HUB_OFFLINE"], os.environ["WANDB_MODE"]],
            writable=[path for path in (sys.prefix, "/usr") if os.access(path, os.W_OK)],
            capabilities=[line.split()[1] for line in open("/proc/self/status") if line.startswith("CapEff")],
        )
    """).assert_clean()
    first, second = run.facts(0), run.facts(1)
    assert (first["node"], second["node"]) == ("node0", "node1")
    assert first["peers"] == second["peers"] == [first["address"], second["address"]]
    assert first["address"] != second["address"] and first["pid"] != second["pid"]
    # A pod has its image's Python, a user that its namespace allows, and a process that holds the lab's stream.
    own = ("/opt/conda/bin/python", 1000, 3) if project.runtime == "kubernetes" else (sys.executable, os.getuid(), 2)
    for facts in (first, second):
        assert (facts["python"], facts["uid"], facts["processes"]) == own
        assert (facts["home"], facts["cwd"]) == (os.path.expanduser("~"), str(project.path))
        assert facts["interfaces"] == ["eth0", "lo"]
        assert facts["offline"] == ["1", "offline"] and facts["shm_gb"] >= 1
        assert not facts["sees_token"] and facts["writable"] == []
        assert int(facts["capabilities"][0], 16) & POWERS_OVER_THE_NODE == 0


def test_the_project_is_copy_on_write_and_only_shared_folders_are_shared(project):
    for name in ("config.txt", "doomed.txt", "old/inner.txt", "data/seed.txt", "out/stale.txt"):
        project.write(name, "the caller's")
    project.write(".distlab/runs/earlier/result.json", "{}")
    run = project.job(
        """
        import shutil
        if RANK == 0:
            write("config.txt", "changed", "a")
            os.remove("doomed.txt")
            os.rename("old", "renamed")
            write("data/new.txt")
            write("/mnt/nfs/new.txt")
            write("/scratch/new.txt")
        barrier()
        files = [os.path.join(parent, name)[2:] for parent, _, names in os.walk(".") for name in names]
        tell(
            files=sorted(name for name in files if name.endswith((".txt", ".json"))),
            nfs=os.listdir("/mnt/nfs"), scratch=os.listdir("/scratch"), config=open("config.txt").read(),
        )
        """,
        shared=["data", "/mnt/nfs"],
        private=["/scratch"],
        hide=["out"],
    ).assert_clean()
    assert run.facts(0) == {
        "files": ["config.txt", "data/new.txt", "data/seed.txt", "renamed/inner.txt"],
        "nfs": ["new.txt"],
        "scratch": ["new.txt"],
        "config": "the caller'schanged",
    }
    assert run.facts(1) == {
        "files": ["config.txt", "data/new.txt", "data/seed.txt", "doomed.txt", "old/inner.txt"],
        "nfs": ["new.txt"],
        "scratch": [],
        "config": "the caller's",
    }
    assert {path.read_text() for path in project.path.rglob("*.txt")} == {"the caller's"}
    assert len(list(project.path.rglob("*.txt"))) == 5
    assert (run.folder.files / "node0/config.txt").read_text() == "the caller'schanged"
    assert (run.folder.files / "shared/data/new.txt").read_text() == "data"


def test_a_shared_folder_inside_another_is_made_too(project):
    body = "open(f'runs/today/{RANK}', 'w'), open(f'/mnt/nfs/logs/{RANK}', 'w')\nbarrier()"
    project.job(body, shared=["runs/today", "/mnt/nfs", "/mnt/nfs/logs"], condition=["shared-disk"]).assert_clean()
    assert not (project.path / "runs").exists()


def test_a_lock_on_a_shared_disk_holds_between_nodes(project):
    run = project.job(
        """
        import fcntl
        lock = open("data/lock", "a")
        if RANK == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        barrier()
        if RANK == 1:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                tell(blocked=True)
        barrier()
        """,
        shared=["data"],
    ).assert_clean()
    assert run.facts(1) == {"blocked": True}


def test_each_rank_has_its_own_output_and_status(project):
    run = project.job(
        """
        print("out of", RANK)
        subprocess.run(["sh", "-c", "echo child of $RANK >&2"])
        barrier()
        sys.exit(7 if RANK == 2 else 0)
        """,
        ranks_per_node=2,
    )
    assert "status 7" in run.only("rank-failed", [2]).message
    assert [run.log(rank).splitlines() for rank in range(4)] == [[f"out of {r}", f"child of {r}"] for r in range(4)]


def test_no_packet_leaves_the_cluster(project):
    """The addresses are from the block kept for documentation, and the listener is this test's own."""
    # A pod's routes are the cluster's, and it is left to a network policy, unless a condition gives it the lab's.
    conditions = ["nat"] if project.runtime == "kubernetes" else []
    with socket.create_server(("127.0.0.1", 0)) as callers:
        arrivals = []
        threading.Thread(target=lambda: arrivals.append(callers.accept()), daemon=True).start()
        run = project.job(f"""
            def sent_by_eth0():
                return next(int(line.split()[10]) for line in open("/proc/net/dev") if "eth0" in line)

            def error_of(action):
                try:
                    action()
                except OSError as error:
                    return error.errno

            routes = [line.split() for line in open("/proc/net/route")][1:]
            # Nothing is sent unless every route but the cluster's own ends in the node itself.
            assert all(route[2] == "00000000" and (route[0] == "lo" or route[1] != "00000000") for route in routes)
            before = sent_by_eth0()
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("192.0.2.1", 9))
            tell(
                tcp=error_of(lambda: socket.create_connection(("192.0.2.1", 80))),
                name=error_of(lambda: socket.getaddrinfo("downloads.invalid", 80)),
                caller=error_of(lambda: socket.create_connection(("127.0.0.1", {callers.getsockname()[1]}))),
                sent=sent_by_eth0() - before,
            )
        """, nodes=1, condition=conditions)  # fmt: skip
        assert arrivals == []
    assert run.assert_passed().facts(0) == {"tcp": 101, "name": socket.EAI_NONAME, "caller": 111, "sent": 0}
    assert [dial.outcome for dial in run.events(Dialled)] == ["no-route", "refused"]
    assert [note.kind for note in run.result.notes] == ["no-internet"]


@pytest.mark.parametrize("host", ["data.example.invalid", "192.0.2.1"])
def test_a_job_that_needs_the_internet_fails_at_once_and_is_told_why(project, host):
    run = project.job(f"import urllib.request; urllib.request.urlopen('http://{host}/set.tar')", timeout=60)
    assert f"tried to reach {host}" in run.unknown() and "--mount" in run.unknown()


def test_odd_project_paths_work_through_a_link(project, tmp_path):
    real = tmp_path / "my project, v2: épreuve 试"
    real.mkdir()
    project.path = tmp_path / "link"
    project.path.symlink_to(real)
    project.write("da,ta: é/seed.txt", "seed")
    run = project.job(
        """
        assert open("da,ta: é/seed.txt").read() == "seed"
        write("da,ta: é/mo del.pt")
        barrier()
        """,
        shared=["da,ta: é"],
    )
    finding = run.only("write-conflict", [0, 1])
    assert (finding.path, finding.source) == ("da,ta: é/mo del.pt", project.line_of("with open(path", "peers.py"))
    assert sorted(path.name for path in real.rglob("*")) == ["da,ta: é", "job.py", "peers.py", "seed.txt"]
