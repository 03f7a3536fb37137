import pytest
from support.sessions import plain_job, run_once

pytestmark = pytest.mark.needs("namespaces")

SOURCE = """
import pytest
from distlab.base.errors import ScenarioError

JOB = {"launcher": "env", "command": "python job.py"}


def test_a_fail_is_returned(lab):
    result = lab.run("scenario.yaml", nodes=3, rank_zero_only="out/*", seed=5)
    assert (result.verdict, result["verdict"], result.seed) == ("fail", "fail", 5)
    assert {rank for finding in result.findings for rank in finding.ranks} == {1, 2}
    assert result["checks"][0]["name"] == "run"


def test_a_command_is_found_beside_the_test(lab):
    assert lab.run(**JOB).verdict == "pass"


def test_a_matrix_has_cells(lab, tmp_path):
    result = lab.run({"jobs": {"main": JOB}, "matrix": {"cluster.nodes": [2, 3]}}, out=tmp_path)
    assert [cell.verdict for cell in result.cells] == ["pass", "pass"]
    assert (tmp_path / "cells/nodes-3/result.json").exists()


def test_a_bad_scenario_raises(lab):
    with pytest.raises(ScenarioError, match="did you mean 'nodes'"):
        lab.run("scenario.yaml", node=3)


def test_too_large_is_unknown(lab, monkeypatch):
    monkeypatch.setenv("DISTLAB_MEMORY_GB", "0.001")
    result = lab.run(**JOB)
    assert result.verdict == "unknown" and "GiB of memory" in result.reasons[0]


def test_wrong_hope(lab):
    assert lab.run(**JOB, rank_zero_only="out/*").verdict == "pass"
"""
FILES = {
    **plain_job("barrier(); write(f'out/{RANK}')", "tests"),
    "tests/scenario.yaml": "jobs: {main: {launcher: env, command: python job.py}}",
    "tests/test_it.py": SOURCE,
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    return run_once(tmp_path_factory, "fixture", FILES, "tests/test_it.py", "-n1")


def test_a_users_tests_of_results_pass(session):
    assert [name for name, outcome in session.outcomes.items() if outcome != "passed"] == ["test_wrong_hope"], session
    assert len(session.outcomes) == SOURCE.count("def test_")


def test_a_failed_test_shows_the_verdict_of_its_run_and_no_other(session):
    assert session.output.count("non-zero-writer  rank 1 (node1, local rank 0) wrote out/1") == 1
    assert "rank 2" not in session.output
    assert session.case("test_wrong_hope", "failed").values("finding")
