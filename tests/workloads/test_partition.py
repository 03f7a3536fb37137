"""The partition scenario."""

import pytest
from distlab.protocol.events import FaultHealed
from support.workloads import SCENARIOS, copy_scenario, plant


@pytest.mark.sweep
def test_the_swarm_heals_on_each_runtime(project_on_each_runtime):
    run = project_on_each_runtime.run(SCENARIOS / "partition").assert_clean()
    during, _, after = run.log(2).partition("whole round 2\n")[2].rpartition("short round")
    assert "with 1 of 3 peers" in during + after and "whole round 10" in after
    assert len(run.events(FaultHealed)) == 1


@pytest.mark.sweep
def test_sides_that_never_meet_again_end_with_different_models(project):
    copy_scenario(project, "partition")
    plant(project, "scenario.yaml", "    for: 10\n", "")
    plant(project, "peer.py", "while whole_rounds < args.rounds:", "while not short_rounds:")
    plant(project, "peer.py", "short_rounds += whole_rounds > 0", "short_rounds += whole_rounds >= 2")
    plant(project, "peer.py", "dht.run_coroutine(greet_initial_peers)", "pass")
    plant(project, "scenario.yaml", "{at_most: 2}", "{at_most: 100}")
    finding = project.run(project.path, warm=["hivemind"]).only("metric-mismatch")
    assert 2 in finding.ranks and "final_loss" in finding.message
