import contextlib
from pathlib import Path

import pytest
from distlab.lab.runner import Runner
from hypothesis import settings
from support import stored_histories
from support.jobs import Project
from support.needs import require

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

RUNTIMES = ("docker", "namespaces")
CHOOSING_A_RUNTIME = ("project_on_each_runtime", "project", "each_runtime", "quick_runtime")


def pytest_addoption(parser):
    parser.addoption("--set-histories-aside", type=Path, metavar="DIR", help="for `make histories`")
    parser.addoption("--on-kubernetes", action="store_true", help="run what is for each runtime there, and not here")
    parser.addoption("--cluster", type=Path, metavar="DIR", help="use the Kubernetes that keeps its state there")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """With --on-kubernetes, a conformance test runs there in place of the runtimes that it has otherwise."""
    if metafunc.config.getoption("on_kubernetes") and metafunc.definition.path.parent.name == "conformance":
        for name in [each for each in CHOOSING_A_RUNTIME if each in metafunc.fixturenames][:1]:
            metafunc.definition.add_marker(pytest.mark.parametrize(name, ["kubernetes"], indirect=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    outcome = yield
    if (drafts := item.config.getoption("set_histories_aside")) and (tmp_path := item.funcargs.get("tmp_path")):
        runs = [file.parent for file in tmp_path.glob("run*/result.json")]
        stored_histories.set_aside(item.nodeid, runs, tmp_path, drafts)
    return outcome


@pytest.fixture(scope="session")
def shared_lab():
    """One lab for the whole suite, so that warm runs on namespaces import torch only once."""
    with Runner() as lab:
        yield lab


@pytest.fixture
def project(request, shared_lab, tmp_path):
    """An empty project whose runs use namespaces, the quicker runtime."""
    if getattr(request, "param", None) == "kubernetes":
        return request.getfixturevalue("pod_project")
    return Project(shared_lab, tmp_path, "namespaces")


@pytest.fixture(scope="session")
def kubernetes(request):
    require("kubernetes")
    from kubernetes_cluster import Cluster, running_cluster

    folder = request.config.getoption("cluster")
    with contextlib.nullcontext(Cluster.at(folder)) if folder else running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def spaces(kubernetes):
    from support.on_kubernetes import Space

    return [Space(kubernetes, level) for level in ("restricted", "privileged")]


@pytest.fixture
def pod_project(spaces, tmp_path, monkeypatch):
    from support.on_kubernetes import PodProject

    return PodProject(spaces, tmp_path, monkeypatch)


@pytest.fixture
def space(kubernetes, monkeypatch):
    """A namespace for this test alone, which the variables lead to."""
    from support.on_kubernetes import Space

    space = Space(kubernetes)
    for name, value in space.variables.items():
        monkeypatch.setenv(name, value)
    yield space
    kubernetes.kubectl("delete", "namespace", space.namespace.name, "--wait=false")


@pytest.fixture(params=RUNTIMES)
def each_runtime(request):
    """As a `LabProcess` takes it."""
    return request.getfixturevalue("space") if request.param == "kubernetes" else request.param


@pytest.fixture
def quick_runtime(request):
    return request.getfixturevalue("space") if getattr(request, "param", None) == "kubernetes" else "namespaces"


@pytest.fixture(params=RUNTIMES)
def project_on_each_runtime(request, shared_lab, tmp_path):
    if request.param == "kubernetes":
        return request.getfixturevalue("pod_project")
    return Project(shared_lab, tmp_path, request.param)


@pytest.fixture(params=["cold", "warm"])
def cold_and_warm(request, shared_lab, tmp_path):
    """For planted bugs, which must give the same finding however the ranks start."""
    return Project(shared_lab, tmp_path, "namespaces", warm=request.param == "warm")


@pytest.fixture(params=[pytest.param("cold", marks=pytest.mark.sweep), "warm"])
def warm_and_cold(request, shared_lab, tmp_path):
    """The same for jobs that import torch, whose cold starts are left to `make sweeps`."""
    return Project(shared_lab, tmp_path, "namespaces", warm=request.param == "warm")
