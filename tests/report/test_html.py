import math

import pytest
from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.result import Comparison, Result
from distlab.protocol import events
from distlab.report.html.logs import BYTES_IN_ALL
from distlab.report.html.writer import MOST_POINTS, write_matrix_report, write_report
from support.histories import HistoryBuilder
from support.reports import (
    HOSTILE,
    HOSTILE_SHOWN,
    embedded,
    evaluate,
    eventful_run,
    failed,
    passed,
    unknown,
    write_run,
    writer_finding,
)

LOOK_AROUND = """
    const all = selector => [...document.querySelectorAll(selector)];
    const texts = selector => all(selector).map(node => node.innerText.replace(/\\s+/g, " ").trim());
    const canvas = document.querySelector("canvas"), box = canvas.getBoundingClientRect();
    const pointer = (type, x, y) =>
        canvas.dispatchEvent(new PointerEvent(type, {clientX: box.left + x, clientY: box.top + y}));
    function painted(kind) {
        const wanted = getComputedStyle(canvas).getPropertyValue(`--${kind}`), found = [];
        const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
        const [r, g, b] = wanted.match(/\\w\\w/g).map(pair => parseInt(pair, 16));
        for (let at = 0; at < pixels.length; at += 4) {
            if (pixels[at] === r && pixels[at + 1] === g && pixels[at + 2] === b) {
                found.push([at / 4 % canvas.width, Math.floor(at / 4 / canvas.width)]);
            }
        }
        return found;
    }
    function choose(selector, value, type) {
        Object.assign(document.querySelector(selector), {value}).dispatchEvent(new Event(type));
        return texts("#logs pre");
    }
    const seen = {
        sections: all("section").map(node => node.id), findings: texts(".finding .kind"),
        files: texts("#files tbody tr"), ports: texts("#ports tbody tr"), stacks: texts(".trace .top"),
        dots: ["actual", "expected"].map(name => all(`figure:first-child .${name} circle`).length),
        painted: ["write", "port", "collective", "error", "fault", "wait"].map(kind => painted(kind).length),
    };
    const [x, y] = painted("write")[0];
    pointer("pointermove", x + 1, y);
    seen.tooltip = texts(".tooltip")[0];
    pointer("pointerdown", x - 300, y), pointer("pointermove", x - 100, y), pointer("pointerup", x - 100, y);
    seen.writesWhenZoomedPast = painted("write").length;
    all(".toggle")[2].click();
    seen.collectivesWhenHidden = painted("collective").length;
    seen.rankLog = choose("#logs select", "1", "change");
    choose("#logs select", "", "change");
    seen.searched = choose("#logs input", "STEP 4", "input");
    const background = () => getComputedStyle(document.body).backgroundColor;
    seen.backgrounds = [background(), (document.querySelector("nav button").click(), background())];
    seen.foreign = all("img").length + performance.getEntriesByType("resource").length;
    seen.title = document.title;
    return seen;
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What one visit in Chromium shows, since starting the browser is the costly part."""
    run, result, logs = eventful_run(name=HOSTILE)
    logs[1] = b"\x1b[31mred\x1b[0m " + HOSTILE.encode(errors="surrogateescape") + b" <!--<script>\n"
    result.cell = "</title>" + HOSTILE
    return evaluate(write_run(tmp_path_factory.mktemp("run"), run, result, logs), LOOK_AROUND)


def test_findings_come_first(seen):
    assert " ".join(seen["sections"]) == "findings checks timeline stacks metrics files ports logs"
    assert seen["findings"] == ["rank-failed", "non-zero-writer", "unknown"]


def test_the_timeline_draws_explains_zooms_and_hides(seen):
    assert all(seen["painted"])
    assert seen["tooltip"].startswith("rank 0 on node0")
    assert "wrote out/model.pt train.py:41" in seen["tooltip"]
    assert seen["writesWhenZoomedPast"] == seen["collectivesWhenHidden"] == 0


def test_tables_say_who_did_what(seen):
    assert seen["files"][1].startswith("out/model.pt non-zero-writer node1 rank 2 wrote it")
    assert seen["ports"][0].startswith("node0:29500 launcher node0 on all addresses rank 2 got a refusal ranks 0-3")
    assert seen["ports"][1].startswith("node0:41871 (any free port) rank 1 on 127.0.0.1 train.py:12 rank 0 conn")
    assert seen["stacks"] == ["rank 3 raised ValueError", "ranks 0-2 waiting in barrier"]


def test_a_metric_is_plotted_with_a_gap_for_its_missing_value(seen):
    assert seen["dots"] == [11, 12]


def test_logs_filter_by_rank_and_by_text(seen):
    assert len(seen["rankLog"]) == 1
    assert seen["searched"] == [f"step 4 on rank {rank}" for rank in (0, 2, 3)]


def test_markup_and_escapes_stay_text(seen):
    assert seen["rankLog"] == [f"red {HOSTILE_SHOWN} <!--<script>"]
    assert seen["files"][2].startswith(HOSTILE_SHOWN)
    assert seen["title"] == f"FAIL </title>{HOSTILE_SHOWN} - distlab"
    assert seen["foreign"] == 0


def test_there_are_two_themes(seen):
    assert len(set(seen["backgrounds"])) == 2


@pytest.mark.needs("chromium")
def test_a_run_that_never_started_has_a_report(tmp_path):
    write_report(RunFolder(tmp_path), HistoryBuilder().scenario, History(), unknown())
    text = evaluate(tmp_path / "report.html", "return document.querySelector('main').innerText")
    assert text.startswith("UNKNOWN") and "run distlab doctor" in text


@pytest.mark.needs("chromium")
def test_a_matrix_links_the_cells_that_have_a_report(tmp_path):
    cell = tmp_path / "cells" / "nodes=2 #a"
    write_run(cell, HistoryBuilder(), passed(), {})
    cells = [passed(cell="two", folder=str(cell)), failed(writer_finding(), cell="four")]
    write_matrix_report(RunFolder(tmp_path), Result(verdict="fail", cells=cells))
    script = """return [...document.querySelectorAll("#cells tbody tr")]
        .map(row => [row.cells[0].innerText, row.querySelector("a")?.href])"""
    rows = evaluate(tmp_path / "report.html", script)
    assert rows == [["pass", (cell / "report.html").as_uri()], ["fail", None]]


def test_huge_logs_keep_their_ends_within_one_budget(tmp_path):
    run, folder = HistoryBuilder(ranks_per_node=16), RunFolder(tmp_path)
    folder.logs.mkdir()
    for rank in range(1, 32):
        with folder.log_file(run.actor(rank)).open("wb") as log:
            log.write(b"first\n" + b"some more output\n" * 5000)
            log.seek(2**30)
            log.write(b"some more output\n" * 5000 + b"last\n")
    page = write_run(tmp_path, run, passed(), {0: b"short\n"})
    short, *long = embedded(page)["logs"]
    assert (short["head"], short["skipped"]) == ("short", 0)
    assert [log["lane"] for log in long] == list(range(1, 32))
    assert all(log["head"].startswith("first") and log["tail"].endswith("\nlast") for log in long)
    assert page.stat().st_size < BYTES_IN_ALL * 1.2


def test_a_long_series_keeps_its_worst_point_and_odd_numbers_are_valid_json(tmp_path):
    actual = [1.0] * 10_000
    actual[4321], actual[77] = 5.0, math.nan
    result = failed(writer_finding(actual=math.inf))
    result.checks[0].comparisons = [Comparison(label="loss", actual=actual, expected=[1.0] * 10_000)]
    data = embedded(write_run(tmp_path, HistoryBuilder(), result, {}))
    points = data["metrics"][0]["points"]
    assert len(points) <= MOST_POINTS and [None, 5.0, 1.0] in points and [None, None, 1.0] in points
    assert data["findings"][0]["actual"] is None


def test_lost_events_and_dials_that_never_got_through(tmp_path):
    run = HistoryBuilder()
    run.add(events.FileChanged(process="node1:999", path="/tmp/x", how="create"))
    for rank, outcome in [(1, "refused"), (1, "connected"), (2, "no-answer")]:
        run.by(rank, events.Dialled, address="10.0.0.2", port=80, outcome=outcome)
    data = embedded(write_run(tmp_path, run, passed(), {}))
    assert data["files"]["rows"][0]["writers"][0]["who"] == "an unknown process"
    assert [deed["bad"] for deed in data["ports"]["rows"][0]["diallers"]] == [False, False, True]


def test_a_process_has_one_stack_that_starts_at_its_program(tmp_path):
    run = HistoryBuilder()
    stack = [["<string>", 1, "<module>"], ["/.distlab/lib/distlab/probe/warm/program.py", 9, "run"], ["a.py", 3, "f"]]
    run.by(1, events.Snapshot, stack=stack, call="barrier")
    run.by(1, events.Snapshot, stack=stack[::2])
    (row,) = embedded(write_run(tmp_path, run, passed(), {}))["stacks"]["rows"]
    assert (row["title"], row["frames"]) == ("waiting in barrier", [["a.py", 3, "f", True]])


@pytest.mark.needs("chromium")
def test_values_that_agree_look_alike_and_one_value_has_no_plot(tmp_path):
    result, steps = passed(), [0, 1]
    result.checks[0].comparisons = [
        Comparison(label="right", steps=steps, actual=[0.26759281] * 2, expected=[0.26759283] * 2, wrong=0),
        Comparison(label="zero", steps=steps, actual=[1e-9] * 2, expected=[0.0] * 2, wrong=0),
        Comparison(label="wrong", steps=steps, actual=[1234.56781] * 2, expected=[1234.56789] * 2, wrong=2),
        Comparison(label="single", steps=[None], actual=[0.5], expected=[0.5], wrong=0),
    ]
    script = """return [document.querySelector("#metrics tbody").innerText.split(/\\s+/).filter(Boolean),
        [...document.querySelectorAll("#metrics figure")].map(plot => [
            Math.abs(plot.querySelector(".actual circle").cy.baseVal.value
                - plot.querySelector(".expected circle").cy.baseVal.value),
            [...plot.querySelectorAll(".value")].map(label => label.textContent)])]"""
    row, plots = evaluate(write_run(tmp_path, HistoryBuilder(), result, {}), script)
    assert row == ["agrees", "single", "0.5", "0.5"]
    assert [pixels_apart < 2 for pixels_apart, _ in plots] == [True, True, False]
    assert all(len(set(labels)) == len(labels) > 1 for _, labels in plots)


def test_the_users_files_come_first_and_temporary_ones_are_folded(project):
    body = """
        import tempfile
        tempfile.NamedTemporaryFile().close()
        tempfile.NamedTemporaryFile(dir=".").close()
        write(os.path.expanduser("~/.cache/library/index"))
        write("/tmp/model.pt")
        write("out/result.json")
    """
    rows = embedded(project.job(body, nodes=1).folder.report_file)["files"]["rows"]
    assert [row["path"] for row in rows[:2]] == ["out/result.json", "/tmp/model.pt"]
    assert [row["isUsers"] for row in rows] == [True, True] + [False] * 4


def test_the_timeline_ends_with_the_job_and_not_with_the_runs_that_follow_it(tmp_path):
    run = HistoryBuilder()
    run.finish()
    ended = run.now
    run.wait(30)
    run.add(events.VariantRun(check="resume", name="resume-restart"))
    assert embedded(write_run(tmp_path, run, passed(), {}))["timeline"]["end"] <= ended
