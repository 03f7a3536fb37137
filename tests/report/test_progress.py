import io
import subprocess
import sys

import pytest
from distlab.protocol import events
from distlab.report.terminal.plain import BURST_LINES, LINES_PER_RANK, LINES_PER_RUN, PlainProgress
from distlab.report.terminal.progress import make_progress
from rich.console import Console
from support.histories import HistoryBuilder
from support.reports import HOSTILE, HOSTILE_SHOWN


def console(terminal=False, encoding="utf-8", **options):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    return Console(file=stream, force_terminal=terminal, _environ={}, **{"width": 200, "height": 100, **options})


def written(screen):
    return screen.file.buffer.getvalue().decode(screen.encoding)


def table(progress):
    return [" ".join(line.split()) for line in progress.render().plain.splitlines()[1:]]


def test_plain_lines_follow_ranks_faults_and_restarts():
    screen = console()
    with make_progress(screen, prefix="[a]") as progress:
        progress.stage("starting 1 node")
        run = HistoryBuilder(nodes=1, listener=progress.event)
        run.join()
        run.add(events.Exited(process=run.spawn("node0", run.processes[0]), status=2))
        run.add(events.Exited(process="node0:999", status=2))
        run.add(events.FaultFired(index=0, kind="loss", target="node0", effect="drops 10%"))
        run.by(1, events.Raised, type="ValueError", message="no")
        run.by(1, events.Exited, status=1)
        run.by(0, events.Exited, status=-15, signalled_by=run.launchers["node0"])
        run.start_ranks()
        run.by(1, events.Exited, status=-11)
        run.finish()
    lines = written(screen).splitlines()
    assert all(line.startswith("[a] [") for line in lines)
    assert [line.split("s] ")[1] for line in lines] == [
        "starting 1 node",
        "job train started on node0",
        *(f"rank {rank} (node0): {state}" for state in ("starting", "joining", "running") for rank in (0, 1)),
        "fault loss (node0): drops 10%",
        "rank 1 (node0): raised ValueError",
        "rank 0 (node0): stopped",
        "rank 0 (node0, attempt 2): starting",
        "rank 1 (node0, attempt 2): starting",
        "rank 1 (node0, attempt 2): killed by SIGSEGV",
        "rank 0 (node0, attempt 2): exited 0",
        "job train finished",
    ]


def test_output_is_limited_in_rate_per_rank_and_per_run():
    screen, run = console(), HistoryBuilder(ranks_per_node=16)
    with PlainProgress(screen, clock=lambda: run.now) as progress:
        for _ in range(2):
            progress.output(run.actor(0), ["spam"] * 1000)
        assert written(screen).count("rank 0 | spam") == BURST_LINES
        for rank in range(32):
            for _ in range(10):
                run.wait(60)
                progress.output(run.actor(rank), ["spam"] * 1000)
    text = written(screen)
    assert text.count("rank 0 | spam") == LINES_PER_RANK
    assert text.count("spam") == LINES_PER_RUN
    assert text.count("rank 0 | ... from here on") == 1
    assert f"{322_000 - LINES_PER_RUN:,} lines of output not shown" in text


@pytest.mark.parametrize("terminal", [False, True])
def test_verbose_shows_every_line_as_text(terminal):
    screen = console(terminal, "ascii")
    with make_progress(screen, verbose=True) as progress:
        run = HistoryBuilder(listener=progress.event)
        progress.output(run.actor(3), [*(f"line {n}" for n in range(3000)), "\r::error::é\n", HOSTILE])
    text = written(screen)
    assert "rank 3 | line 2999\nrank 3 | : :error::\\xe9\n" in text
    assert f"rank 3 | {HOSTILE_SHOWN}" in text and "\x1b]" not in text


@pytest.mark.parametrize("terminal", [False, True])
def test_nothing_is_written_while_a_debugger_has_the_terminal(terminal):
    screen = console(terminal)
    with make_progress(screen) as progress:
        run = HistoryBuilder(listener=progress.event)
        progress.suspend()
        before = written(screen)
        assert before.count("\x1b[?25l") == before.count("\x1b[?25h") == terminal
        run.add(events.FaultFired(index=0, kind="kill", target="rank 1", effect="sent SIGKILL"))
        progress.output(run.actor(0), ["hello"])
        assert written(screen) == before
        progress.resume()
        assert "fault kill (rank 1): sent SIGKILL" in written(screen)


def test_the_table_has_a_row_per_rank():
    with make_progress(console(True)) as progress:
        run = HistoryBuilder(listener=progress.event)
        progress.output(run.actor(0), ["step 1", HOSTILE, ""])
        run.by(1, events.Joining, rank=1, world=4)
        run.by(2, events.Raised, type="ValueError", message="no")
        run.add(events.FaultFired(index=0, kind="pause", target="", effect="", processes=[run.processes[3]]))
        assert table(progress) == [
            f"rank 0 node0 running {HOSTILE_SHOWN}",
            "rank 1 node0 joining",
            "rank 2 node1 raised ValueError",
            "rank 3 node1 paused",
        ]
        run.add(events.FaultHealed(index=0, kind="pause", effect=""))
        assert table(progress)[3] == "rank 3 node1 starting"


@pytest.mark.parametrize(("ranks", "height"), [(64, 100), (16, 10)])
def test_the_table_folds_for_many_ranks_or_a_short_terminal(ranks, height):
    with make_progress(console(True, height=height)) as progress:
        run = HistoryBuilder(ranks_per_node=ranks // 2, listener=progress.event)
        run.join()
        run.by(5, events.Exited, status=3)
        assert table(progress) == ["1 rank 5 exited 3", f"{ranks - 1} ranks 0-4, 6-{ranks - 1} running"]


def test_silent_progress_and_the_page_need_no_rich():
    code = "import sys, distlab.history.progress, distlab.report.html.writer; sys.exit('rich' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
