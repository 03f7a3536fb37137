"""Each session here runs programs/marked.py, and each test looks at one part of what it reported."""

import json
import re
from pathlib import Path

import pytest
from support.sessions import run_once, run_pytest, write_files

pytestmark = pytest.mark.needs("namespaces")

PROGRAMS = Path(__file__).parent / "programs"
SOURCE = (PROGRAMS / "marked.py").read_text()
FILES = {
    "tests/test_it.py": SOURCE,
    "tests/conftest.py": (PROGRAMS / "marked_conftest.py").read_text(),
    "tests/noisy.py": "class Noise(UserWarning): pass",
    "data.txt": "the caller's",
}
ESSENTIALS = "test_sum or test_fresh or test_assertion or test_crash or test_deadlock or test_fixtures or test_after"


def line_of(text):
    return next(number for number, line in enumerate(SOURCE.splitlines(), 1) if text in line)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    return run_once(tmp_path_factory, "marked", FILES, "-rA", DISTLAB_MEMORY_GB="64")


@pytest.fixture(scope="module", params=["namespaces", "docker", pytest.param("xdist", marks=pytest.mark.sweep)])
def each_session(request, tmp_path_factory):
    if request.param == "namespaces":
        return request.getfixturevalue("session")
    option = "--distlab-runtime=docker" if request.param == "docker" else "-n2"
    return run_once(tmp_path_factory, f"marked-{request.param}", FILES, "-rA", "-k", ESSENTIALS, option)


def test_each_parameter_runs_on_every_rank(each_session):
    runtime = "docker" if each_session.folder.endswith("docker") else "namespaces"
    for name in ("test_sum[1]", "test_sum[lambda]"):
        assert each_session.case(name, "passed").values("runtime") == [runtime]


def test_each_test_has_fresh_processes_and_a_clean_disk(each_session):
    for name in ("test_fresh[0]", "test_fresh[1]", "test_after_all_that"):
        each_session.case(name, "passed")
    assert Path(each_session.folder, "data.txt").read_text() == "the caller's"
    assert not Path(each_session.folder, "litter").exists()


def test_tests_share_warm_interpreters_but_not_random_streams(each_session):
    facts = [json.loads(text) for text in re.findall(r"^FACTS (.*)", each_session.output, re.MULTILINE)]
    assert len({each["random"] for each in facts}) == 6
    interpreters = {each["hash"] for each in facts if each["rank"] == 0}
    assert len(interpreters) <= (2 if each_session.folder.endswith("xdist") else 1)


def test_a_failed_assertion_is_shown_once_with_its_ranks(each_session):
    case = each_session.case("test_assertion", "failed")
    assert case.message.startswith("ranks 1, 3: assert [1, 2, 1] == [1, 2, 0]")
    assert each_session.output.count(">       assert [1, 2, RANK % 2] == [1, 2, 0]") == 1
    assert "At index 2 diff: 1 != 0" in case.text and "failed on ranks 1, 3" in case.text
    assert f"tests/test_it.py:{line_of('RANK % 2')}: AssertionError" in case.text
    assert "Connection closed" not in case.text and "in_rank.py" not in case.text
    assert re.search(r"stdout of rank 3 call -+\ngreetings from 3\n", each_session.output)
    assert json.loads((case.folder / "result.json").read_text())["verdict"] == "fail"
    assert (case.folder / "report.html").is_file()


def test_a_crash_or_a_deadlock_fails_that_test_alone(each_session):
    assert re.match(r"rank-failed: rank 1 .*SIGABRT", each_session.case("test_crash", "failed").message)
    deadlock = each_session.case("test_deadlock", "failed")
    assert deadlock.message.startswith("hang: ") and f"test_it.py:{line_of('.recv(')}" in deadlock.message
    each_session.case("test_fixtures", "passed")


def test_only_failures_keep_their_run_folders(each_session):
    kept = {folder for case in each_session.cases.values() for folder in case.values("folder")}
    assert kept == set(map(str, Path(each_session.folder, ".distlab/runs").iterdir()))
    assert not any(case.values("folder") for case in each_session.cases.values() if case.outcome == "passed")


@pytest.mark.parametrize(
    "name", ["test_method[3]", "test_ignored_warning", "test_torchrun_with_simulated_gpus", "test_unmarked"]
)
def test_what_should_pass_does(session, name):
    session.case(name, "passed")


def test_one_ranks_skip_is_the_tests_at_its_line(session):
    session.case("test_skip_on_one_rank", "skipped")
    assert f"tests/test_it.py:{line_of('not on the second')}: not on the second node" in session.output
    assert not session.case("test_skip_mark", "skipped").properties


def test_xfail_sees_the_class_of_a_ranks_exception(session):
    session.case("test_xfail", "xfailed")


def test_different_failures_each_get_a_line(session):
    text = session.case("test_different_failures", "failed").text
    assert "failed on ranks 0, 1" in text
    assert "5 cents are not 6" in text and "KeyError: 'unknown'" in text


def test_a_cold_start_is_noted(session):
    session.case("test_cold", "passed")
    assert re.search(r"NOTE .*test_cold: .*started cold: PYTHONHASHSEED", session.output)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_early_return", "left-early: rank 1"),
        ("test_skip_hides_no_failure", "rank 1: ValueError: a real failure"),
        ("test_silent_exit", "ranks 0, 1 exited with 0 before the test returned"),
        ("test_warning", "ranks 0, 1: UserWarning: too old"),
        ("test_finding", "non-zero-writer: rank 1"),
        ("test_lock", "`lock`, a lock, cannot be sent to the ranks"),
        ("test_capsys", "`capsys`, a CaptureFixture, cannot be sent to the ranks"),
        ("test_subtests", "`subtests`, a Subtests, cannot be sent to the ranks"),
        ("test_misspelt", "nodes"),
        ("test_positional", "takes only keywords"),
        ("test_no_nodes", "@pytest.mark.distlab: nodes"),
        ("test_too_large", "GiB of memory"),
        ("test_unittest", "cannot run a unittest.TestCase"),
    ],
)
def test_a_failure_names_its_cause(session, name, message):
    assert message in session.case(name, "failed").message


def test_workers_of_xdist_report_as_one_process_does(tmp_path):
    """Cold, to spare each worker two imports of torch. The sweep has the same with torch."""
    source = """
        import os, pytest
        from helpers import RANK

        pytestmark = pytest.mark.distlab(process_group=False, warm=False)

        def test_passes():
            assert os.environ["FROM_CONFTEST"] == "yes"

        def test_skips():
            pytest.skip("no need")

        def test_fails():
            assert {"rank": RANK} == {"rank": 0}
    """
    files = {"lib/helpers.py": "import os; RANK = int(os.environ.get('RANK', -1))", "a/b/test_it.py": source}
    files |= {"conftest.py": FILES["tests/conftest.py"], "pytest.ini": "[pytest]\npythonpath = lib"}
    link = tmp_path / "link"
    link.symlink_to(write_files(tmp_path / "a project", files))
    session = run_pytest(link, "-n2", "--import-mode=importlib", str(link))
    assert session.outcomes == {"test_passes": "passed", "test_skips": "skipped", "test_fails": "failed"}, session
    assert "failed on rank 1" in session.output and "{'rank': 1} != {'rank': 0}" in session.output


def test_the_checks_of_training_run_only_if_the_mark_asks(tmp_path):
    source = """
import pytest, torch

@pytest.mark.parametrize("", [
    pytest.param(id="plain", marks=pytest.mark.distlab()),
    pytest.param(id="asked", marks=pytest.mark.distlab(check=["data"])),
])
def test_one_batch():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.arange(32.0).reshape(8, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
"""
    write_files(tmp_path, {"test_it.py": source})
    finished = run_pytest(tmp_path, "-rA")
    finished.case("test_one_batch[plain]", "passed")
    finished.case("test_one_batch[asked]", "failed")
    assert "duplicate-data" in finished.output


def test_a_finding_in_a_marked_test_shows_its_line(session):
    text = session.case("test_finding", "failed").text
    assert re.search(r"^ +> +\d+ \| ", text, re.MULTILINE) and "distlab explain non-zero-writer" in text
