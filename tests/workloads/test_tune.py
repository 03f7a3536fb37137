"""The tune scenario's traps and further cases."""

import pytest
from distlab.checks.failure.lab_limits import outside_contacts
from distlab.protocol.events import Labelled
from support.workloads import SCENARIOS, copy_scenario, plant

TUNE = SCENARIOS / "tune"


def mismatches(run):
    assert run.kinds == ["metric-mismatch"], repr(run)
    return {finding.message.split(" in ")[0]: finding for finding in run.result.findings}


@pytest.mark.sweep
def test_a_script_that_calls_failed_trials_and_a_blown_budget_a_success(project):
    """The storage is no shared folder, so the trial on node1 fails at its first checkpoint."""
    copy_scenario(project, "tune")
    plant(project, "experiment.py", "if results.errors:", "if False:")
    plant(project, "experiment.py", "if time_taken > args.budget_seconds:", "if False:")
    metrics = [
        {"published": {"json": "out/report.json", "key": "trial_states.TERMINATED"}, "equals": 2},
        {"published": {"json": "out/report.json", "key": "time_taken"}, "equals": {"at_most": 0.5}},
    ]
    job = {"launcher": "ray", "command": "python experiment.py --storage results --trials 2 --budget-seconds 0.5"}
    run = project.run({"jobs": {"tune": job}, "checks": {"metrics": metrics}})

    found = mismatches(run)
    assert "2 trials finished" in run.log(0)
    assert (found["trial_states.TERMINATED"].expected, found["trial_states.TERMINATED"].actual) == (2, 1)
    assert found["time_taken"].actual > 0.5
    (note,) = run.result.notes
    assert note.message.startswith("1 of 2 Tune trials ended in error")
    assert "on node1" in note.message and "--shared results" in note.message


@pytest.mark.sweep
def test_success_reported_with_every_trial_in_error(project):
    copy_scenario(project, "tune")
    plant(project, "scenario.yaml", "--trials 4", "--trials 1")
    plant(project, "scenario.yaml", "equals: 4", "equals: 1")
    plant(project, "trainables.py", 'config["lr"]', 'config["learning_rate"]')
    plant(project, "experiment.py", "if results.errors:", "if False:")
    plant(project, "experiment.py", '"trial_states": progress.trial_states', '"trial_states": {"TERMINATED": 1}')

    run = project.run(project.path)
    finding = mismatches(run)["trial_states.TERMINATED"]
    assert (finding.expected, finding.actual) == (0, 1)
    assert ["KeyError: 'learning_rate'" in note.message for note in run.result.notes] == [True], repr(run)


@pytest.mark.sweep
def test_a_trial_resumes_from_s3_when_its_node_is_killed(project):
    run = project.run(TUNE / "node-loss.scenario.yaml").assert_clean()
    places = [(each.label, each.node) for each in run.events(Labelled) if "Tune trial" in each.label]
    (moved,) = [label for label, node in places if node == "node1"]
    assert (moved, "node0") in places
    assert outside_contacts(run.folder.read_history()) == []


@pytest.mark.sweep
def test_a_lost_node_ends_a_trial_that_may_not_fail(project):
    copy_scenario(project, "tune")
    plant(project, "node-loss.scenario.yaml", " --max-failures 1", "")
    finding = project.run(project.path / "node-loss.scenario.yaml").only("rank-failed")
    assert "the fault `kill` on node1" in " ".join([finding.message, *finding.evidence])


@pytest.mark.sweep
def test_the_scalability_shapes(project):
    cells = project.run(TUNE / "shapes.scenario.yaml").result.cells
    assert [(cell.verdict, cell.findings, cell.notes) for cell in cells] == [("pass", [], [])] * 3


@pytest.mark.sweep
def test_the_scenario_on_each_runtime(project_on_each_runtime):
    project_on_each_runtime.run(TUNE).assert_clean()
