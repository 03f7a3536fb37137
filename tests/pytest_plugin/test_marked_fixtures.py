"""One session runs programs/with_fixtures.py, and each test looks at one part of what it reported."""

import re
from pathlib import Path

import pytest
from support.sessions import run_once

pytestmark = pytest.mark.needs("namespaces")

TOP = """
    import os, pytest

    @pytest.fixture(autouse=True, scope="session")
    def of_the_top_conftest():
        os.top_level = 1
        os.environ.update(FROM_THE_TOP="yes", RANK="0")
"""
SOURCE = (Path(__file__).parent / "programs/with_fixtures.py").read_text()
FILES = {"conftest.py": TOP, "tests/conftest.py": "", "tests/test_it.py": SOURCE}


@pytest.fixture(scope="module", params=["namespaces", pytest.param("docker", marks=pytest.mark.sweep)])
def session(request, tmp_path_factory):
    return run_once(tmp_path_factory, f"fixtures-{request.param}", FILES, "-rA", f"--distlab-runtime={request.param}")


def test_seeds_patches_and_teardowns_work_in_the_ranks_and_values_stay_alike(session):
    session.case("test_effects[7]", "passed")
    tokens = re.findall(r"^TOKEN (\w+) (\d)", session.output, re.MULTILINE)
    assert len(tokens) == 2 and tokens[0][0] == tokens[1][0]
    assert not re.search("NOTE .*test_effects", session.output)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_teardown", "rank 1: AssertionError: assert not ['lost a batch']"),
        ("test_teardown_method", "rank 1: assert 2 <= 1"),
        ("test_thread", "rank 1: AssertionError: in a thread"),
        ("test_late_thread", "rank 1: AssertionError: in a thread"),
    ],
)
def test_a_teardown_or_a_thread_that_fails_in_a_rank_fails_the_test(session, name, message):
    assert session.case(name, "failed").message.startswith(message)


def test_a_thread_may_fail_if_pytest_is_told_so(session):
    session.case("test_thread_that_may_fail", "passed")


def test_a_fixture_that_cannot_run_in_the_ranks_is_named(session):
    session.case("test_named", "passed")
    assert re.search("NOTE .*test_named: the fixture `data` .* changes files", session.output)
    assert re.search("NOTE .*test_named: the fixture `verbose` .* raised .*config", session.output)
