"""`distlab audit`, as it is typed."""

import re
import subprocess
import sys

import pytest

SAVES = """
barrier()
if RANK == 0:
    write(f"out/run-{time.time_ns()}/step-10.pt")
    write("out/draft")
    os.rename("out/draft", "out/last.pt")
write(f"out/shard-{RANK}.pt")
barrier()
"""
COMMAND = ("--cold", "--launcher", "env", "--out", "audit", "--", "python", "job.py")


def test_it_ends_with_a_scorecard_and_leaves_a_test(cli):
    cli.job(SAVES)
    output = cli("audit", *COMMAND)
    assert re.search(r"^holds +files +\w", output, re.MULTILINE) and re.search(
        r"^not checked +\w", output, re.MULTILINE
    )
    assert "2 nodes of 2 ranks, with private disks" in output and "pass     with a shared disk" in output
    assert "as a test  pytest audit/audit.scenario.yaml" in output
    written = (cli.path / "audit/audit.scenario.yaml").read_text()
    assert re.findall(r"path: \"?([^\"\n]+)", written) == ["out/last.pt", "out/run-*/step-*.pt"]

    def pytest_says():
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "audit/audit.scenario.yaml"]
        return subprocess.run(command, cwd=cli.path, env=cli.environ, capture_output=True, text=True).stdout

    assert "1 passed" in pytest_says()
    cli.job(SAVES.replace("if RANK == 0", "if LOCAL_RANK == 0"))
    assert "non-zero-writer" in pytest_says()


def test_a_failure_exits_as_a_run_does_and_is_in_the_one_result(cli):
    cli.job("barrier()\nif LOCAL_RANK == 0: write('out/model.pt', str(RANK))\nbarrier()")
    output = cli("audit", *COMMAND, status=1)
    assert re.search(r"needs +a shared disk", output) and re.search(r"^fails +files +write-conflict", output, re.M)
    kinds = [each["kind"] for check in cli.result("audit")["checks"] for each in check["findings"]]
    assert kinds == ["write-conflict"]
    assert "write-conflict" in cli("check", "audit", status=1)
    cli("audit", "--private-disks", *COMMAND[:3], *COMMAND[5:])


def test_a_scenario_keeps_its_shape_and_starts_warm(cli):
    cli.job("barrier()", audit=True)
    assert "2 nodes of 1 rank," in cli("audit", "--set", "audit.clusters=false", "--budget", "5m", "--out", "audit")
    assert cli.result("audit")["warm"] and "budget: 300" in (cli.path / "audit/scenario.yaml").read_text()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--budget", "0"], "--budget: .*more than 0"),
        (["--budget", "soon"], "--budget: "),
        (["--resume-command", ""], "--resume-command: "),
        (["--resume-command", "python job.py", "--skip", "resume"], "resume is both asked for and skipped"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(cli, words, complaint):
    assert re.search(complaint, cli("audit", *words, "--", "python", "job.py", status=2))
    assert not (cli.path / ".distlab").exists()
