"""The part of `make test-kubernetes` that `make test` runs. It is one test, so that one worker makes a cluster."""

import pytest
from distlab.protocol.events import Bound, FileChanged
from kubernetes_cluster import running_cluster
from support.labs import wait_until
from support.on_kubernetes import PodProject, Space

IN_TURN = """
    tell(clock=time.monotonic(), uid=os.getuid())
    with socket.socket() as probe:
        probe.bind(("", 0))
        tell(port=probe.getsockname()[1])
    for turn in range(200):
        if turn % 2 == RANK:
            turn and open(f"out/turns/{turn - 1}").read()
            write(f"out/turns/{turn}")
        barrier()
    write(f"out/{RANK}.log")
    open("out/turns/model.pt", "w").write("weights")  # both
"""
CUT_OFF = """
    barrier()
    print("now")
    while True:
        with socket.socket() as line:
            line.settimeout(1)
            try:
                line.connect((f"node{1 - RANK}", 7000))
            except ConnectionRefusedError:
                continue
            except TimeoutError:
                break
"""


@pytest.mark.needs("kubernetes", "docker")
def test_two_machines_with_different_clocks(tmp_path, monkeypatch):
    with running_cluster() as cluster:
        restricted = Space(cluster)
        project = PodProject([restricted], tmp_path, monkeypatch)
        run = project.job(IN_TURN, shared=["out/turns"])
        assert run.only("write-conflict", [0, 1]).source == project.line_of("# both")
        history = run.folder.read_history()
        assert sorted(history.run.machines.values()) == list(cluster.machines)
        assert abs(run.facts(0)["clock"] - run.facts(1)["clock"]) > 90_000 and run.facts(0)["uid"] == 1000
        turns = [name for each in run.events(FileChanged) if (name := each.path.rpartition("/")[2]).isdigit()]
        assert turns == list(map(str, range(200))) and not any("read" in note.kind for note in run.result.notes)
        assert {run.facts(0)["port"], run.facts(1)["port"]} <= {each.port for each in run.events(Bound)}

        partition = {"set": {"faults": [{"partition": [["node0"], ["node1"]], "when": {"output": "now"}}]}}
        assert "the fault partition needs root with NET_ADMIN" in project.job(CUT_OFF, **partition).unknown()
        wait_until(lambda: not restricted.objects())
        project.spaces.append(Space(cluster, "privileged"))
        project.job(CUT_OFF, **partition).assert_passed()
