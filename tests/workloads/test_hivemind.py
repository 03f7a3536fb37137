"""The hivemind launcher, and the hivemind scenario's traps and further cases."""

import re

import pytest
from distlab.checks.failure.lab_limits import outside_contacts
from support.workloads import SCENARIOS, copy_scenario, plant

pytestmark = pytest.mark.needs("hivemind")

HIVEMIND = SCENARIOS / "hivemind"
WARM = {"warm": ["hivemind"]}
MEETING = """
    import os, time, hivemind
    from hivemind.utils import get_dht_time

    dht = hivemind.DHT(
        [os.environ["INITIAL_PEERS"]], host_maddrs=["/ip4/0.0.0.0/tcp/0"], nat_port_map=False,
        wait_timeout=30, startup_timeout=120, start=True,
    )
    dht.store("present", True, get_dht_time() + 600, subkey=os.environ["RANK"])
    while len(present := dht.get("present", latest=True).value) < 2:
        time.sleep(0.2)
    print("met", sorted(present), "through", os.environ["INITIAL_PEERS"])
"""


def alive_peers(run):
    return [int(count) for count in re.findall(r"(\d+) alive peers", run.log(0, "monitor"))]


@pytest.mark.parametrize(
    "project_on_each_runtime", ["namespaces", pytest.param("docker", marks=pytest.mark.sweep)], indirect=True
)
def test_peers_meet_through_the_labs_root_and_need_not_shut_down(project_on_each_runtime):
    project = project_on_each_runtime
    project.write("peer.py", MEETING)
    options = {"host_maddrs": "/ip4/0.0.0.0/tcp/31337"}
    job = {"launcher": "hivemind", "command": "python peer.py", "options": options}
    run = project.run({"jobs": {"peers": job}}, **WARM).assert_clean()
    address = run.folder.read_history().run.addresses["node0"]
    assert all(f"met ['0', '1'] through /ip4/{address}/tcp/31337/p2p/" in run.log(rank) for rank in (0, 1))
    assert outside_contacts(run.folder.read_history()) == []


def test_a_loss_divided_by_the_number_of_peers_and_a_peer_that_logs_too(project):
    copy_scenario(project, "hivemind")
    plant(project, "monitor.py", "for record in records) / mini_steps", "for record in records) / len(records)")
    logging = 'os.makedirs("wandb"); open("wandb/peer.log", "w").write("mine")\n    publisher.close()'
    plant(project, "peer.py", "publisher.close()", logging)
    plant(project, "scenario.yaml", "--steps 3", "--steps 2")
    run = project.run(project.path, **WARM)

    assert run.kinds == ["metric-mismatch", "non-zero-writer"], repr(run)
    (mismatch,) = [each for each in run.result.findings if each.kind == "metric-mismatch"]
    (writer,) = [each for each in run.result.findings if each.kind == "non-zero-writer"]
    assert (mismatch.job, writer.job, writer.ranks) == ("monitor", "peers", [0, 1])
    assert mismatch.message.startswith("loss in wandb") and "it matches" in mismatch.message, mismatch.message
    assert mismatch.actual > mismatch.expected


@pytest.mark.sweep
def test_a_dht_on_loopback(project):
    copy_scenario(project, "hivemind")
    plant(project, "swarm.py", 'host_maddrs=["/ip4/0.0.0.0/tcp/0"],', "")
    finding = project.run(project.path, **WARM).only("loopback-only", ranks=[0])
    assert finding.nodes == ["node0"]
    assert "listens only on 127.0.0.1" in finding.message


@pytest.mark.sweep
def test_one_nan_poisons_the_total(project):
    copy_scenario(project, "hivemind")
    plant(project, "swarm.py", ", allow_inf_nan=False", "")
    plant(project, "peer.py", "loss=sum(losses),", 'loss=float("nan") if os.environ["RANK"] == "1" else sum(losses),')
    plant(project, "scenario.yaml", "--steps 3", "--steps 1")
    finding = project.run(project.path, **WARM).only("metric-mismatch")
    assert "is NaN" in finding.message and "rank 1 had NaN" in finding.message
    assert finding.actual is None


@pytest.mark.sweep
def test_a_division_by_no_mini_steps(project):
    copy_scenario(project, "hivemind")
    plant(project, "monitor.py", "if mini_steps == 0:", "if False:")
    # The peers stay at their first record until the monitor has seen it.
    plant(project, "scenario.yaml", "--min-peers 2", "--min-peers 3")
    finding = project.run(project.path, **WARM).only("rank-failed")
    assert finding.job == "monitor"
    assert f"ZeroDivisionError at {project.line_of('/ mini_steps', 'monitor.py')}" in finding.message


@pytest.mark.sweep
def test_a_killed_peer_leaves_the_count(project):
    counts = alive_peers(project.run(HIVEMIND / "killed-peer.scenario.yaml", **WARM).assert_clean())
    assert (counts[0], counts[-1]) == (3, 2)


@pytest.mark.sweep
def test_a_late_peer_joins_the_count(project):
    counts = alive_peers(project.run(HIVEMIND / "late-peer.scenario.yaml", **WARM).assert_clean())
    assert (counts[0], counts[-1]) == (2, 3)


@pytest.mark.sweep
def test_the_scenario_on_each_runtime(project_on_each_runtime):
    project_on_each_runtime.run(HIVEMIND).assert_clean()
