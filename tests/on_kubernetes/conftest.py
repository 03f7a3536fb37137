import pytest
from support.on_kubernetes import PodProject


@pytest.fixture
def own_project(space, tmp_path, monkeypatch):
    return PodProject([space], tmp_path, monkeypatch)
