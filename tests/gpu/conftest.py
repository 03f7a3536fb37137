"""Most tests run on simulated GPUs too. That compares the two, and keeps them working where there is no GPU."""

import pytest
from support.gpus import have_a_gpu_for_each_node
from support.jobs import Project

REAL = pytest.param("real", marks=pytest.mark.gpu)


@pytest.fixture
def enough_gpus(tmp_path_factory, monkeypatch):
    have_a_gpu_for_each_node(tmp_path_factory.mktemp("programs"), monkeypatch)


def _project(request, lab, tmp_path):
    if request.param == "real":
        request.getfixturevalue("enough_gpus")
    return Project(lab, tmp_path, "namespaces", gpus="1" if request.param == "real" else "simulated")


@pytest.fixture(params=[REAL])
def real(request, shared_lab, tmp_path):
    """A project whose nodes have one real GPU each."""
    return _project(request, shared_lab, tmp_path)


@pytest.fixture(params=[REAL, "simulated"])
def either(request, shared_lab, tmp_path):
    return _project(request, shared_lab, tmp_path)


@pytest.fixture(params=[REAL, pytest.param("simulated", marks=pytest.mark.sweep)])
def either_in_sweeps(request, shared_lab, tmp_path):
    """The same for slower tests, whose simulated form is left to `make sweeps`."""
    return _project(request, shared_lab, tmp_path)
