import json
import re
from pathlib import Path

import pytest
from support.sessions import plain_job, run_once, run_pytest, write_files

pytestmark = pytest.mark.needs("namespaces")

JOB = """
    barrier()
    print("train" + "ing")
    if RANK <= int(os.environ.get("LAST_WRITER", 0)):
        os.makedirs("out"); open("out/model.pt", "w").write("weights")
"""
SCENARIO = """
jobs:
  train: {launcher: env, command: python job.py}
checks:
  rank_zero_only: [out/model.pt]
"""
FILES = {
    **plain_job(JOB, "saves"),
    "saves/scenario.yaml": SCENARIO,
    "saves/writers.scenario.yaml": f"{SCENARIO}matrix:\n  jobs.train.env.LAST_WRITER: [0, 1]",
    "saves/known.scenario.yaml": f"{SCENARIO}expect: [non-zero-writer]\nmatrix:\n  jobs.train.env.LAST_WRITER: [1]",
    "saves/not_a_scenario.yaml": "[",
    "alone.scenario.yaml": "jobs: {idle: {launcher: env, command: 'true'}}",
}
FAILING = "writers[LAST_WRITER-1]"


@pytest.fixture(scope="module", params=["-n0", "-n2"])
def session(request, tmp_path_factory):
    name = f"scenarios{request.param}"
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"}
    return run_once(tmp_path_factory, name, FILES, request.param, "--distlab-seed=7", **github)


def test_each_cell_is_a_test_and_unknown_is_a_failure(session):
    assert session.outcomes == {
        "saves": "passed",
        "writers[LAST_WRITER-0]": "passed",
        FAILING: "failed",
        "known[LAST_WRITER-1]": "passed",
        "alone": "failed",
    }, session
    assert session.status == 1
    assert session.cases["alone"].values("verdict") == ["unknown"] and session.cases["alone"].values("reason")


def test_junit_carries_the_findings(session):
    case = session.case(FAILING, "failed")
    (finding,) = case.values("finding")
    assert finding.startswith("non-zero-writer: rank 1") and case.message == finding
    assert "distlab run saves/writers.scenario.yaml --cell LAST_WRITER-1 --runtime namespaces --seed 7" in case.text
    assert "> 5 | " in case.text and "distlab explain non-zero-writer" in case.text
    assert json.loads((case.folder / "result.json").read_text())["verdict"] == "fail"


def test_the_summary_says_what_passes_checked(session):
    assert re.search(r"PASS  saves/scenario.yaml::saves: .*checked .*rank_zero_only", session.output)
    assert "training" not in session.output


def test_github_gets_one_annotation_for_each_cause_and_a_summary(session):
    assert len(re.findall(r"^::error file=saves/job.py,line=5,", session.output, re.MULTILINE)) == 1
    summary = Path(session.folder, "summary.md").read_text()
    assert summary.count("## distlab") == 1 and "non-zero-writer" in summary


def test_one_file_is_shown_as_it_runs_and_its_run_folder_is_no_test(tmp_path):
    project = write_files(tmp_path / "project", plain_job(JOB) | {"scenario.yaml": SCENARIO})
    session = run_pytest(project, "scenario.yaml", "--distlab-out=runs", DISTLAB_RUNTIME="docker")
    case = session.case("scenario", "passed")
    assert (case.values("runtime"), case.folder.parent) == (["docker"], project / "runs")
    assert re.search(r"rank 1 *\| training", session.output)
    assert "rank 0 alone wrote out/model.pt" in session.output

    (case.folder / "files/test_copied.py").write_text("def test_copy(): ...")
    listing = run_pytest(project, "--collect-only", "-q").output
    assert re.findall(r"\S+::\S+", listing) == ["scenario.yaml::scenario"]


def test_a_bad_scenario_is_a_collection_error_with_its_line(tmp_path):
    session = run_pytest(write_files(tmp_path / "project", {"scenario.yaml": f"{SCENARIO}timeuot: 5"}))
    assert session.status == 2 and "Traceback" not in session.output
    assert re.search(r"scenario.yaml:5.*timeuot.*timeout", session.output), session


def test_a_session_without_distributed_tests_pays_nothing(tmp_path):
    source = """
        import sys

        def test_modules():
            assert {name for name in sys.modules if name.startswith("distlab")} == {"distlab", "distlab.pytest_plugin"}
    """
    project = write_files(tmp_path / "project", {"test_it.py": source})
    run_pytest(project).case("test_modules", "passed")
    assert not (project / ".distlab").exists()
