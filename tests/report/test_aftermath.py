"""The first error stays in sight, and what follows from it stays in the logs."""

import io

import pytest
from distlab.lab.options import RunOptions
from distlab.report.terminal.live import LiveProgress
from distlab.report.terminal.plain import PlainProgress
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from rich.console import Console
from support.jobs import PEERS, TORCH, Run
from support.needs import require

JOB = """
import datetime, traceback
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds={patience}))
dist.barrier()
time.sleep(0.2)
if RANK == 3:
    {trouble}
dist.all_reduce(torch.ones(1), group=group)
"""
NOISE = ("closed by peer", "ChildFailedError", "SIGTERM", "exitcode", "Root Cause")
each_launcher = pytest.mark.parametrize("launcher", ["torchrun", "env"])


def watch(project, trouble, launcher="env", progress=None, patience=60, verbose=False):
    """The run, and what it printed as it went."""
    require("namespaces")
    project.write("peers.py", PEERS)
    project.write("job.py", TORCH + JOB.format(trouble=trouble, patience=patience))
    options = Overrides.from_options(command="python job.py", launcher=launcher, ranks_per_node=2, warm=True)
    screen = io.StringIO()
    with progress or PlainProgress(Console(file=screen), verbose=verbose) as shown:
        how = RunOptions(runtime="namespaces", out=project.path.parent / "run", progress=shown)
        result = project.lab.run(load_scenario(None, options, base=project.path), how)
    return Run(result), screen.getvalue()


def tracebacks(text):
    return [line.partition(" |")[0] for line in text.splitlines() if "Traceback (most" in line]


@each_launcher
def test_only_the_rank_that_raised_shows_its_traceback(project, launcher):
    run, text = watch(project, "raise ValueError('bad batch')", launcher)
    run.only("rank-failed", [3])
    assert tracebacks(text) == ["rank 3"] and "ValueError: bad batch" in text, text
    assert not [each for each in NOISE if each in text], text
    assert "about a lost peer are left in logs/" in text and "Traceback" in run.log(0) + run.log(1) + run.log(2)


@each_launcher
def test_a_killed_rank_leaves_no_traceback_at_all(project, launcher):
    run, text = watch(project, "os.kill(os.getpid(), 9)", launcher)
    run.only("rank-failed", [3])
    assert tracebacks(text) == [] and "rank 3 (node1): killed" in text, text


@each_launcher
def test_of_those_that_wait_in_vain_only_the_first_is_shown(project, launcher):
    run, text = watch(project, "time.sleep(6)", launcher, patience=3)
    assert run.verdict == "fail"
    assert len(tracebacks(text)) == 1 and "ChildFailedError" not in text, text


@pytest.mark.parametrize(
    "trouble",
    ["raise ConnectionResetError('Connection closed by peer')", "socket.create_connection(('127.0.0.1', 9))"],
)
def test_a_cause_that_is_itself_a_connection_error_is_shown(project, trouble):
    _, text = watch(project, trouble, "torchrun")
    assert tracebacks(text) == ["rank 3"] and "rank 3 (node1): raised Connection" in text, text


def test_a_connection_error_that_the_job_survives_is_shown(project):
    trouble = "try: socket.create_connection(('127.0.0.1', 9))\n    except OSError: traceback.print_exc()"
    _, text = watch(project, trouble)
    assert tracebacks(text) == ["rank 3"] and "ConnectionRefusedError" in text, text


def test_verbose_leaves_nothing_out(project):
    _, text = watch(project, "raise ValueError('bad batch')", verbose=True)
    assert len(tracebacks(text)) > 1


def test_the_live_table_tells_the_cause_from_those_that_lost_it(project):
    progress = LiveProgress(Console(file=io.StringIO(), force_terminal=True, width=200, height=50))
    watch(project, "raise ValueError('bad batch')", progress=progress)
    table = progress.render().plain
    assert "raised ValueError" in table and "lost a peer" in table
    assert "RuntimeError" not in table, table
