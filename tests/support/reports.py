"""Results and runs for the report's tests, and a browser to open them in."""

import html
import json
import re
import shutil
import subprocess
import tempfile

from distlab.history.folder import RunFolder
from distlab.history.result import CheckResult, Comparison, Finding, Note, Result
from distlab.protocol import events
from distlab.report.html.writer import write_report
from support.histories import PROJECT, HistoryBuilder, stack
from support.needs import require

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\">[bold]{{data}}\x1b]0;title\x07\udcff"
HOSTILE_SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\x07", "\\x07").replace("\udcff", "\\xff")


def writer_finding(rank=2, **fields):
    return Finding(
        **{
            "kind": "non-zero-writer",
            "message": f"rank {rank} (node1, local rank 0) wrote out/model.pt at train.py:41",
            "job": "train",
            "ranks": [rank],
            "nodes": ["node1"],
            "path": "out/model.pt",
            "source": "train.py:41",
            "evidence": ["out/model.pt matches out/*.pt", "rank 0 wrote it too, on node0"],
            "fix": "Guard the write with dist.get_rank() == 0, not with the local rank.",
            **fields,
        }
    )


def failed(*findings, **fields):
    check = CheckResult(name="rank_zero_only", verdict="fail", findings=list(findings))
    return Result(**{"verdict": "fail", "runtime": "docker", "seed": 7, "checks": [check], **fields})


def passed(**fields):
    check = CheckResult(name="files", verdict="pass", summary="no two ranks wrote one of 3 files")
    return Result(**{"verdict": "pass", "runtime": "docker", "checks": [check], **fields})


def unknown(reason="no runtime works here; run distlab doctor", **fields):
    checks = [CheckResult(name="run", verdict="unknown", reason=reason), *passed().checks]
    return Result(verdict="unknown", checks=checks, **fields)


def write_run(path, run, result, logs):
    """Stores the logs, given as bytes by rank, and writes the report."""
    folder = RunFolder(path)
    folder.logs.mkdir(parents=True, exist_ok=True)
    for rank, output in logs.items():
        folder.log_file(run.actor(rank)).write_bytes(output)
    write_report(folder, run.scenario, run.history, result)
    return folder.report_file


def eventful_run(name="out/events.log"):
    """A 2x2 run with something in every part of the report: its builder, its result and its logs."""
    run = HistoryBuilder()
    run.wait(0.6)
    run.by(2, events.Dialled, address="10.0.0.2", port=29500, outcome="refused")
    run.wait(0.2)
    run.add(events.Listened(process=run.launchers["node0"], address="0.0.0.0", port=29500, requested=29500))
    for rank in range(4):
        run.wait(0.03)
        run.by(rank, events.Dialled, address="::ffff:10.0.0.2", port=29500, outcome="connected", stack=stack(12))
    run.by(1, events.Listened, address="127.0.0.1", port=41871, requested=0, stack=stack(12))
    run.by(0, events.Dialled, address="127.0.0.1", port=41871, outcome="connected", stack=stack(12))
    run.join()
    for step in range(60):
        run.wait(0.16 if 25 < step < 32 else 0.04)
        run.collective(step)
        if step == 25:
            run.add(events.FaultFired(index=0, kind="delay", target="node1", effect="50 ms on each packet"))
        if step == 31:
            run.add(events.FaultHealed(index=0, kind="delay", effect="the link is back to normal"))
        if step % 20 == 19:
            run.write(0, "out/model.pt")
            written = run.write(2, "out/model.pt")
            for rank in range(4):
                run.write(rank, name, "append", line=35)
    run.wait(0.3)
    for rank in (0, 1, 2):
        run.by(rank, events.Snapshot, call="barrier", stack=stack(52, library_frames=4))
    trace = [*stack(60), *stack(18, "evaluate", "eval.py", 3)]
    raised = run.by(3, events.Raised, type="ValueError", message="the last batch is empty", stack=trace)
    run.by(3, events.Exited, status=1)
    run.wait(0.3)
    run.finish("failed")
    kept = f"files/node0{PROJECT}/out/model.pt"
    run.add(events.FileKept(disk="node0", path=f"{PROJECT}/out/model.pt", size=48_213, stored=kept))
    crash = Finding(
        kind="rank-failed",
        message="rank 3 (node1, local rank 1) raised ValueError: the last batch is empty",
        ranks=[3],
        nodes=["node1"],
        source="eval.py:18",
        consequences=["ranks 0-2 waited in barrier at train.py:52"],
        time=raised.time,
    )
    loss = [2.3 * 0.8**step + 0.2 for step in range(12)]
    actual = [None if step == 9 else value * (1 + 0.03 * step) for step, value in enumerate(loss)]
    plots = [
        Comparison(label="val_loss in out/metrics.json", steps=list(range(12)), actual=actual, expected=loss),
        Comparison(label="accuracy", steps=[None], actual=[0.91], expected=[0.91]),
    ]
    checks = [
        CheckResult(name="run", verdict="fail", findings=[crash]),
        *failed(writer_finding(time=written.time)).checks,
        *passed().checks,
        CheckResult(name="metrics", verdict="unknown", reason="the job ended early", comparisons=plots),
    ]
    note = Note(kind="private-copies", message=f"{name} was written on two disks; try --condition shared-disk")
    logs = {rank: b"".join(b"step %d on rank %d\n" % (n, rank) for n in range(6)) for rank in range(4)}
    return run, failed(checks=checks, notes=[note], seconds=run.now), logs


def chromium(page, *options):
    """Opens a file in a browser that can reach no host, and returns what the browser printed."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    require("chromium")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            program,
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--no-proxy-server",
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            f"--user-data-dir={profile}",
            "--window-size=1280,900",
            *options,
            page.as_uri(),
        ]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


def evaluate(page, script):
    """What the body of a function returns when it runs in a copy of the page."""
    copy = page.with_name("probed.html")
    probe = f"""<script>
        let answer;
        try {{ answer = {{value: (() => {{ {script} }})()}}; }}
        catch (error) {{ answer = {{error: error.stack}}; }}
        document.documentElement.replaceChildren(Object.assign(
            document.createElement("output"), {{textContent: JSON.stringify(answer)}}));
    </script></body>"""
    copy.write_text(page.read_text("utf-8").replace("</body>", probe), "utf-8")
    answer = json.loads(html.unescape(re.search("<output>(.*)</output>", chromium(copy, "--dump-dom"))[1]))
    assert "error" not in answer, answer["error"]
    return answer["value"]


def embedded(page):
    """The data that a page was given."""
    return json.loads(re.search('id="data">(.*)</script>', page.read_text("utf-8"))[1])
