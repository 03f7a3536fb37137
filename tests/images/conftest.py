import pytest
from distlab.lab.runner import Runner
from support.engines import remote_engine
from support.jobs import Project


@pytest.fixture
def engine(monkeypatch):
    with remote_engine(monkeypatch) as remote:
        yield remote


@pytest.fixture
def remote_project(engine, tmp_path):
    """A project whose lab reaches the engine over TCP."""
    with Runner() as lab:
        yield Project(lab, tmp_path, "docker")


@pytest.fixture
def docker_project(shared_lab, tmp_path):
    return Project(shared_lab, tmp_path, "docker")
