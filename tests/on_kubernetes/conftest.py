import pytest
from support.on_kubernetes import PodProject, Space


@pytest.fixture
def space(kubernetes, monkeypatch):
    """A namespace for this test alone, which the variables lead to."""
    space = Space(kubernetes)
    for name, value in space.variables.items():
        monkeypatch.setenv(name, value)
    yield space
    kubernetes.kubectl("delete", "namespace", space.namespace.name, "--wait=false")


@pytest.fixture
def own_project(space, tmp_path, monkeypatch):
    return PodProject([space], tmp_path, monkeypatch)
