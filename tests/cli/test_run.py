import json
import re
import shlex
import signal
import subprocess
import sys
from datetime import datetime, timedelta
from xml.etree import ElementTree

import pytest


def test_a_failure_reaches_ci_with_the_command_that_reproduces_it(cli):
    cli.job("barrier()\nassert RANK == 0, 'no <data> & 100%'")
    github = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(cli.path.parent), "GITHUB_STEP_SUMMARY": "summary.md"}
    output = cli("run", "--out", "first run", "--junit", "reports/junit.xml", status=1, **github)
    assert re.search(r"^::error file=my project/job.py,line=3,title=distlab%3A rank-failed::.*100%25", output, re.M)
    failure = ElementTree.parse(cli.path / "reports/junit.xml").find(".//failure")
    assert failure.get("type") == "rank-failed" and "no <data> & 100%" in failure.text
    command = re.search(r"^reproduce +(.*)", output, re.M)[1]
    assert command in failure.text and command in (cli.path / "summary.md").read_text()
    assert "the same findings came back" in cli(*shlex.split(command)[1:], status=1)


def test_repeat_says_how_often_each_cause_shows(cli):
    # Each round has a seed of its own, and so puts rank 0 on node1 or on node2.
    cli.job("barrier()\nassert RANK or NODE == 'node1'", cluster={"nodes": 3, "conditions": ["shuffled-ranks"]})
    run = cli.start("run", "--repeat", "5", "--out", "run")
    output = run.stdout.read()
    cells = cli.result("run")["cells"]
    failed = [cell["cell"] for cell in cells if cell["verdict"] == "fail"]
    assert [cell["cell"] for cell in cells] == [f"repeat-{n}" for n in range(1, 6)]
    assert len({cell["seed"] for cell in cells}) > 1
    assert run.wait() == (1 if failed else 0)
    headline = f"{len(failed)} of 5 runs failed ({len(failed) * 20}%)" if failed else "5 of 5 runs passed"
    assert headline in output and headline in cli("check", "run", status=run.returncode)
    if failed:
        assert f"rank-failed at job.py:3, in {len(failed)} of 5" in output
        assert f"distlab replay run/cells/{failed[0]}" in output
    assert re.search("replay +the same", cli("replay", "run", status=run.returncode))


def test_the_matrix_names_cells_that_run_takes(cli):
    cli.job("barrier(); print('world', WORLD)", matrix={"cluster.nodes": [2, 3]})
    (line,) = cli("matrix").splitlines()
    assert json.loads(line) == {"include": [{"cell": f"nodes-{n}", "cluster.nodes": n} for n in (2, 3)]}
    output = cli("run", "--cell", "nodes-3", "--out", "run")
    assert "world 3" in output and "world 2" not in output and "reproduce" not in output
    assert cli.result("run")["cell"] == "nodes-3"
    assert "did you mean 'nodes-3'" in cli("run", "--cell", "node-3", status=2)


WAITS_IN_CELLS = {"matrix": {"jobs.train.env.CELL": ["a", "b", "c"]}}


def test_parallel_cells_start_as_there_is_room_and_ctrl_c_ends_them_all(cli):
    cli.job("barrier(); print('up'); time.sleep(999)", **WAITS_IN_CELLS)
    run = cli.start("run", "-j", "3", "-v", "--out", "run", DISTLAB_MAX_RANKS="4")
    cli.read_until(run, r"(?s)(?=.*waiting for cores)(.*rank 0 \| up){2}")
    run.send_signal(signal.SIGINT)
    assert "1 of the 3 runs never started" in run.stdout.read()
    assert run.wait() == 130
    result = cli.result("run")
    assert [(cell["verdict"], cell["interrupted"]) for cell in result["cells"]] == [("unknown", True)] * 2
    assert cli.scratch_folders() == []
    assert "never started" in cli("check", "run", status=3)


def test_parallel_cells_that_do_not_fit_together_take_turns(cli):
    cli.job("barrier(); assert os.environ['CELL'] != 'b'", **WAITS_IN_CELLS)
    cli("run", "-j", "3", "--out", "run", status=1, DISTLAB_MAX_RANKS="2")
    assert [cell["verdict"] for cell in cli.result("run")["cells"]] == ["pass", "fail", "pass"]
    spans = []
    for history in cli.path.glob("run/cells/*/history.jsonl"):
        events = [json.loads(line) for line in history.read_text().splitlines()]
        start = datetime.fromisoformat(events[0]["started_at"])
        spans.append((start, start + timedelta(seconds=events[-1]["time"] - events[0]["time"])))
    first, second, third = sorted(spans)
    assert first[1] <= second[0] and second[1] <= third[0]


def test_a_bad_scenario_is_refused_before_anything_starts(cli):
    cli.write("scenario.yaml", "jobs:\n  train:\n    command: python job.py\n    rank_per_node: 2\n")
    assert re.search(r"scenario.yaml:4: .*did you mean 'ranks_per_node'", cli("run", status=2))
    assert not (cli.path / ".distlab").exists() and not cli.state.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--runtime", "podman"], "unknown runtime 'podman'"),
        (["--out", "."], "must be new or empty"),
        (["--junit", "job.py/junit.xml"], "--junit: cannot write"),
        (["--keep", "-j", "2"], "cannot go with -j"),
        (["--repeat", "0"], "--repeat"),
    ],
)
def test_bad_usage_is_refused_before_anything_starts(cli, words, message):
    cli.job("")
    assert message in cli("run", *words, status=2)
    assert not (cli.path / ".distlab").exists() and not cli.state.exists()


def test_a_cluster_too_large_for_the_memory_is_refused_with_the_limit(cli):
    output = cli("run", "--nodes", "50", "--", "python", "job.py", status=3, DISTLAB_MEMORY_GB="2")
    assert "DISTLAB_MEMORY_GB is 2.0 GiB" in output
    assert not cli.state.exists()


def test_with_no_runtime_the_run_is_unknown_and_doctor_says_what_to_do(cli):
    cli.job("barrier()")
    cli.environ |= {"DISTLAB_RUNTIME": "docker", "DOCKER_HOST": f"unix://{cli.path.parent}/nothing.sock"}
    assert "distlab doctor" in cli("run", "--junit", "junit.xml", status=3)
    assert ElementTree.parse(cli.path / "junit.xml").getroot().get("errors") == "1"
    assert re.search(r"no +docker .*install Docker", cli("doctor", "--runtime", "docker", status=3))


def test_a_terminal_shows_a_row_for_each_rank_and_gets_its_cursor_back(cli):
    cli.job("barrier(); print(f'step {RANK + 10}'); time.sleep(999)")
    terminal = cli.in_terminal("run", NO_COLOR="1")
    terminal.expect(r"running train.*2 nodes on namespaces")
    terminal.expect(r"rank 0[^\n]*node0[^\n]*running[^\n]*step 10[^\n]*\n[^\n]*rank 1[^\n]*node1[^\n]*step 11")
    terminal.sendintr()
    terminal.expect_exact("\x1b[?25h")
    terminal.expect(r"UNKNOWN.*interrupted")
    assert terminal.exit_status() == 130
    assert cli.scratch_folders() == []


def test_a_reader_that_leaves_changes_neither_the_status_nor_the_junit_file(cli):
    cli.job("barrier()")
    run = cli.start("run", "--junit", "junit.xml", PYTHONUNBUFFERED="")
    run.stdout.close()
    assert run.wait() == 0
    assert ElementTree.parse(cli.path / "junit.xml").getroot().get("tests") == "1"


@pytest.mark.needs("namespaces")
def test_a_run_imports_nothing_that_it_does_not_use(cli):
    cli.job("barrier()")
    command = [sys.executable, "-X", "importtime", "-m", "distlab", "run"]
    done = subprocess.run(command, cwd=cli.path, env=cli.environ, capture_output=True, text=True, check=True)
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert "distlab.lab.runner" in imported
    assert not imported & {"torch", "docker", "pytest", "rich.console", "distlab.cli.hunt", "distlab.report.ci"}
    assert not [name for name in imported if name.endswith((".concluding", ".experiments", ".manifests.translation"))]


def test_debug_logs_what_the_lab_does_and_no_secret(cli):
    cli.job("subprocess.run(['true', os.environ['TOKEN']])\nbarrier()")
    output = cli("run", "--debug", "--pass-env", "TOKEN", "--out", "run", TOKEN="tok_4f9a8b7c6d5e")
    stored = (cli.path / "run/debug.log").read_text()
    for text in (output, stored):
        assert all(each in text for each in ("trying the runtime namespaces", "to node1: spawn", '"event":"job-ended"'))
        assert "4f9a8b" not in text
    assert (
        "debug" not in cli("run", "--pass-env", "TOKEN", "--out", "quiet", TOKEN="a")
        and not (cli.path / "quiet/debug.log").exists()
    )
