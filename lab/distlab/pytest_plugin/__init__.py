"""The pytest plugin. Every pytest run loads this module, so it imports the rest only when that is used."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from distlab.pytest_plugin.fixture import LabFixture
    from distlab.pytest_plugin.remote import RemoteRunFolders
    from distlab.pytest_plugin.runs import Runs

_FIRST_ENVIRONMENT = dict(os.environ)

RUNS: pytest.StashKey[Runs] = pytest.StashKey()
CURRENT_ITEM: pytest.StashKey[pytest.Item] = pytest.StashKey()
RECORDS: pytest.StashKey[list[dict[str, Any]]] = pytest.StashKey()
"""An item's runs that are in no report yet."""
FAILURE: pytest.StashKey[Any] = pytest.StashKey()
"""How to show a marked test's failure or skip, which happened in a rank."""


def changed_variables() -> list[str]:
    """The variables that have been set since before any conftest was read."""
    return [name for name, value in os.environ.items() if _FIRST_ENVIRONMENT.get(name) != value]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("distlab", "distributed tests on a simulated cluster")
    group.addoption(
        "--distlab-runtime",
        choices=("auto", "docker", "namespaces", "kubernetes"),
        help="default: DISTLAB_RUNTIME, or else auto",
    )
    group.addoption("--distlab-out", metavar="DIR", help="where run folders go; default: .distlab/runs")
    group.addoption("--distlab-warm", action="store_true", help="fork ranks from an interpreter that has torch loaded")
    group.addoption(
        "--distlab-keep-warm", metavar="TIME", help="start warm, and keep the interpreters until idle so long"
    )
    group.addoption("--distlab-seed", type=int, metavar="N", help="fix the lab's own choices")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "distlab(nodes=2, ranks_per_node=1, **options): run the test on every rank")
    config.addinivalue_line("markers", "distlab_scenario: a test that was collected from a scenario file")
    config.pluginmanager.register(_Reports(config), "distlab-reports")
    if keep_warm_seconds(config):
        config.option.distlab_warm = True


def keep_warm_seconds(config: pytest.Config) -> float | None:
    if (typed := config.getoption("distlab_keep_warm")) is None:
        return None
    from distlab.base.errors import ScenarioError
    from distlab.scenario.model.durations import seconds_above_zero

    try:
        return seconds_above_zero("--distlab-keep-warm", typed)
    except ScenarioError as error:
        raise pytest.UsageError(str(error)) from None


def _is_run_folder(folder: Path) -> bool:
    if not os.path.isfile(folder / "scenario.yaml"):
        return False
    from distlab.history.folder import RunFolder

    return RunFolder(folder).is_labs_own


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """A run folder holds a scenario, and may hold copies of tests."""
    return _is_run_folder(collection_path) or None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not f".{file_path.name}".endswith(".scenario.yaml"):
        return None
    if _is_run_folder(file_path.parent) and not parent.session.isinitpath(file_path):
        return None
    from distlab.pytest_plugin.scenario_files import ScenarioFile

    return ScenarioFile.from_parent(parent, path=file_path)


def pytest_collection_finish(session: pytest.Session) -> None:
    # A fixture that a marked test uses may be set up for an earlier test.
    if any(item.get_closest_marker("distlab") for item in session.items):
        from distlab.pytest_plugin.marked.fixtures.watch import FixtureWatch

        if not session.config.pluginmanager.has_plugin(FixtureWatch.NAME):
            session.config.pluginmanager.register(FixtureWatch(), FixtureWatch.NAME)


@pytest.fixture(scope="session")
def lab(pytestconfig: pytest.Config) -> LabFixture:
    """Runs scenarios: `lab.run(scenario, **overrides)` returns the result, and does not raise on a fail."""
    from distlab.pytest_plugin.fixture import LabFixture

    return LabFixture(pytestconfig)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    item.config.stash[CURRENT_ITEM] = item


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    # These never reach the hook below, and would pass without having run on any rank.
    if item.get_closest_marker("distlab") and type(item).__name__ == "TestCaseFunction":
        pytest.fail("@pytest.mark.distlab cannot run a unittest.TestCase; use a plain class", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    if pyfuncitem.get_closest_marker("distlab") is None:
        return None
    from distlab.pytest_plugin.marked.marked_test import run_on_every_rank

    run_on_every_rank(pyfuncitem)
    return True


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (failure := item.stash.get(FAILURE, None)) is not None:
        del item.stash[FAILURE]
        # A skip is a tuple, which an xfail or another plugin may have overruled.
        if isinstance(failure, tuple) == isinstance(report.longrepr, tuple):
            report.longrepr = failure
    if records := item.stash.get(RECORDS, None):
        from distlab.pytest_plugin.reports import attach_runs

        del item.stash[RECORDS]
        attach_runs(item, report, records)
    return report


class _Reports:
    """Gathers the reports that hold runs. Under pytest-xdist, those of all workers reach the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports: list[pytest.TestReport] = []
        self._remote_folders: RemoteRunFolders | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        if spec.popen and not spec.via:
            node.workerinput["distlab_variables"] = changed_variables()
        else:
            from distlab.pytest_plugin.remote import RemoteRunFolders

            node.workerinput["distlab_is_remote"] = True
            self._remote_folders = self._remote_folders or RemoteRunFolders(self._config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._remote_folders:
            self._remote_folders.take(report)
        if hasattr(report, "distlab_runs") and not hasattr(self._config, "workerinput"):
            self._reports.append(report)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._reports:
            from distlab.pytest_plugin.summary import write_summary

            write_summary(terminalreporter, self._reports)
