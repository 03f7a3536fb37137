"""Every bundled workload passes as it is shipped."""

import pytest
from support.needs import use_python_with
from support.workloads import SCENARIOS

WORKLOADS = sorted(path.parent.name for path in SCENARIOS.glob("*/scenario.yaml"))
# The rest run on namespaces, so that CI has both runtimes without running each workload twice.
ON_DOCKER = ("ddp", "hivemind")
PACKAGES_APART = {"mpi": "openmpi", "deepspeed": "deepspeed"}
# Two have faults, and `Trainer` gives all ranks one seed.
NOTES = {"elastic": {"restart"}, "partition": {"restart"}, "aim": {"one-random-stream"}}


def assert_passes(project, name, monkeypatch):
    if name in PACKAGES_APART:
        use_python_with(PACKAGES_APART[name], monkeypatch)
    run = project.run(SCENARIOS / name, seed=None).assert_passed()
    notes = {note.kind for result in (run.result, *run.result.cells) for note in result.notes}
    assert notes <= NOTES.get(name, set()), repr(run)


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_once(project, name, monkeypatch):
    project.runtime = "docker" if name in ON_DOCKER else "namespaces"
    assert_passes(project, name, monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_three_times_on_each_runtime(project_on_each_runtime, name, turn, monkeypatch):
    assert_passes(project_on_each_runtime, name, monkeypatch)
