from xml.etree import ElementTree

from distlab.history.result import Result
from distlab.report.ci import annotations, job_summary, junit_xml
from markdown_it import MarkdownIt
from support.reports import HOSTILE, HOSTILE_SHOWN, failed, passed, unknown, writer_finding


def test_junit_has_a_case_per_scenario_or_cell():
    cells = [failed(writer_finding(message=HOSTILE + "\0\uffff]]>"), cell="n2"), unknown(cell="n4")]
    xml = junit_xml({"ddp\x01": passed(seconds=1.5), "grid": Result(verdict="fail", cells=cells)})
    root = ElementTree.fromstring(xml.encode())
    assert [root.get(key) for key in ("tests", "failures", "errors", "time")] == ["3", "1", "1", "1.500"]
    good, bad, unsure = root.iter("testcase")
    assert [case.get("name") for case in (good, bad, unsure)] == ["ddp\\x01", "grid[n2]", "grid[n4]"]
    assert good.find("failure") is None and good.find("error") is None
    assert bad.find("failure").get("type") == "non-zero-writer"
    assert HOSTILE_SHOWN in bad.find("failure").text
    assert HOSTILE_SHOWN in bad.find(".//property[@name='distlab.finding']").get("value")
    assert "distlab doctor" in unsure.find("error").get("message")


def test_a_matrix_that_was_cut_short_is_no_pass(tmp_path):
    result = Result(verdict="unknown", interrupted=True, cells=[passed(cell="n2")])
    assert ElementTree.fromstring(junit_xml({"grid": result}).encode()).get("errors") == "1"
    assert "unknown" in job_summary({"grid": result})
    assert "interrupted" in annotations(result, tmp_path, tmp_path)[0]


def test_the_summary_renders_users_text_as_text():
    message = "a | b `c` *d* [e](f) <img src=x> &amp; ~~g~~ \\"
    result = failed(writer_finding(message=message, evidence=["x\n# heading", HOSTILE]))
    summary = job_summary({"__ddp__": result, "ok": passed()})
    page = ElementTree.fromstring(f"<div>{MarkdownIt().enable(['table', 'strikethrough']).render(summary)}</div>")
    assert [cell.text for cell in page.find(".//tbody/tr")][1:3] == ["__ddp__", f"non-zero-writer: {message}"]
    assert not {"a", "img", "em", "code", "s", "h1"} & {element.tag for element in page.iter()}
    assert f"Evidence: {HOSTILE_SHOWN}" in [item.text for item in page.iter("li")]


def test_the_summary_stays_within_githubs_limit():
    result = failed(*[writer_finding(evidence=["é" * 1000] * 6)] * 10)
    summary = job_summary({f"run{n}": result for n in range(12)})
    assert len(summary.encode()) < 1024 * 1024 and "run11" in summary


def test_annotations_are_escaped_and_placed_in_the_workspace(tmp_path):
    finding = writer_finding(message="100%\n::error::x", source="a,b:c.py:41", evidence=[], fix=None)
    matrix = Result(verdict="fail", cells=[failed(finding, cell="n2"), failed(finding, cell="n4")])
    assert annotations(matrix, tmp_path / "job", tmp_path) == [
        "::error file=job/a%2Cb%3Ac.py,line=41,title=distlab%3A non-zero-writer::100%25%0A::error::x"
    ]


def test_annotations_without_a_place_and_those_left_out(tmp_path):
    for source in ("/usr/lib/x.py:3", "../x.py:3", "<string>:1", None):
        (command,) = annotations(failed(writer_finding(source=source)), tmp_path, tmp_path)
        assert command.startswith("::error title=")
    assert "distlab doctor" in annotations(unknown(), tmp_path, tmp_path)[0]
    assert "expected hang" in annotations(failed(expected=["hang"]), tmp_path, tmp_path)[0]
    reproduced = failed(writer_finding(), verdict="pass", expected=["non-zero-writer"])
    assert annotations(reproduced, tmp_path, tmp_path) == []
