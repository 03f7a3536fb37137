import pytest
from distlab.runner import Lab
from support.jobs import Project

RUNTIMES = ("docker", "namespaces")


@pytest.fixture(scope="session")
def shared_lab():
    """One lab for the whole suite, so that warm runs on namespaces import torch only once."""
    with Lab() as lab:
        yield lab


@pytest.fixture
def project(shared_lab, tmp_path):
    """An empty project whose runs use namespaces, the quicker runtime."""
    return Project(shared_lab, tmp_path, "namespaces")


@pytest.fixture(params=RUNTIMES)
def project_on_each_runtime(request, shared_lab, tmp_path):
    return Project(shared_lab, tmp_path, request.param)
