"""A pytest plugin that sorts the tests into tiers, and accounts for those that were left out.

A test is fast unless it has a need: it starts a cluster, or uses torch or a program beyond Python.
"""

from collections import defaultdict

import pytest
from support.needs import LEFT_OUT, require, running

# The helpers behind these say what they need when they know it. `cases` import torch, and `seen` is a browser.
_SLOW_FIXTURES = {"shared_lab", "cli", "engine", "cases", "seen", "kubernetes"}


def pytest_addoption(parser):
    parser.addoption("--leave-nothing-out", action="store_true", help="fail if any test is skipped")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not _SLOW_FIXTURES.isdisjoint(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.needs())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    running.is_fast = not any(map(item.get_closest_marker, ("needs", "sweep", "gpu")))
    for mark in item.iter_markers("needs"):
        require(*mark.args)


def _skipped(config):
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    return terminal.stats.get("skipped", []) if terminal else []


def pytest_terminal_summary(terminalreporter, config):
    by_reason = defaultdict(list)
    for report in _skipped(config):
        by_reason[report.longrepr[2].removeprefix("Skipped: ").removeprefix(LEFT_OUT)].append(report.nodeid)
    for reason, tests in sorted(by_reason.items()):
        terminalreporter.section(f"{len(tests)} left out, for want of {reason}", yellow=True)
        terminalreporter.line("\n".join(sorted(tests)))
    if by_reason and config.getoption("leave_nothing_out"):
        terminalreporter.section("nothing may be left out of this run", red=True)


def pytest_sessionfinish(session):
    if session.config.getoption("leave_nothing_out") and _skipped(session.config):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
