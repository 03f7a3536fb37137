import io

from distlab.history.result import Finding, NotChecked, Note, Result
from distlab.report.verdict import print_verdict, verdict_text
from rich.console import Console
from support.reports import HOSTILE, HOSTILE_SHOWN, failed, passed, unknown, writer_finding

COMMAND = "distlab replay " + "/a/long/path" * 12


def printed(result, encoding="utf-8", **options):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_verdict(result, Console(file=stream, width=60, **options), reproduce=COMMAND)
    return stream.buffer.getvalue().decode(encoding)


def test_the_first_cause_comes_first_with_all_that_is_known():
    crash = Finding(kind="rank-failed", message="rank 3 raised", consequences=["rank 0 lost it"], time=9)
    result = failed(writer_finding(time=1), crash, folder="/runs/1")
    assert verdict_text(result, reproduce="distlab replay /runs/1").splitlines() == [
        "FAIL  2 findings",
        "",
        "rank-failed  rank 3 raised",
        "  then     rank 0 lost it",
        "  explain  distlab explain rank-failed",
        "",
        "non-zero-writer  rank 2 (node1, local rank 0) wrote out/model.pt at train.py:41",
        "  at       train.py:41",
        "  evidence out/model.pt matches out/*.pt",
        "           rank 0 wrote it too, on node0",
        "  fix      Guard the write with dist.get_rank() == 0, not with the local rank.",
        "  explain  distlab explain non-zero-writer",
        "",
        "ran on     docker runtime, seed 7",
        "run folder /runs/1",
        "reproduce  distlab replay /runs/1",
    ]


def test_a_pass_says_what_was_checked_and_how():
    text = verdict_text(passed(gpus="simulated", warm=True, notes=[Note(kind="x", message="take care")]))
    assert text.startswith("PASS")
    for part in ("no two ranks wrote one", "docker runtime, simulated GPUs, warm start", "take care"):
        assert part in text


def test_unknown_says_why_and_lists_no_comforts():
    text = verdict_text(unknown(interrupted=True))
    assert text.startswith("UNKNOWN") and "(interrupted)" in text
    assert "run: no runtime works here; run distlab doctor" in text
    assert "PASS" not in text and "no two ranks" not in text


def test_expectations_are_met_missed_or_exceeded():
    met = verdict_text(failed(writer_finding(), verdict="pass", expected=["non-zero-writer"]))
    assert met.startswith("PASS  found non-zero-writer, as the scenario expects")
    assert verdict_text(failed(expected=["hang"])).startswith("FAIL  expected hang, but found nothing")
    both = verdict_text(failed(Finding(kind="hang", message="stuck"), writer_finding(), expected=["hang"]))
    assert both.index("non-zero-writer  rank 2") < both.index("hang (expected)  stuck")


def test_many_findings_stay_short_and_hide_no_kind():
    evidence = [f"frame {n}" for n in range(200)]
    findings = [writer_finding(rank, evidence=evidence) for rank in range(500)]
    notes = [Note(kind="x", message=f"note {n}") for n in range(100)]
    text = verdict_text(failed(*findings, Finding(kind="port-leak", message="leaked"), notes=notes))
    assert len(text.splitlines()) < 40
    for part in ("port-leak  leaked", "frame 199", "494 more findings", "94 more notes"):
        assert part in text


def test_a_matrix_has_a_row_per_cell_and_each_failure_once():
    cells = [passed(cell="n1"), unknown(cell="n2"), *(failed(writer_finding(), cell=n) for n in ("n3", "n4"))]
    text = verdict_text(Result(verdict="fail", cells=cells))
    assert text.startswith("FAIL  4 cells: 2 fail, 1 unknown, 1 pass")
    rows = [line.split()[:2] for line in text.splitlines()[2:6]]
    assert rows == [["pass", "n1"], ["unknown", "n2"], ["fail", "n3"], ["fail", "n4"]]
    assert text.count("Guard the write") == 1


def test_only_a_terminal_wraps_and_never_a_command():
    result = failed(writer_finding())
    assert printed(result, force_terminal=False) == verdict_text(result, reproduce=COMMAND) + "\n"
    *wrapped, command = printed(result, force_terminal=True, color_system=None).splitlines()
    assert max(map(len, wrapped)) <= 60 and command.endswith(COMMAND)


def test_a_jobs_text_stays_text_in_any_encoding():
    result = failed(writer_finding(message=HOSTILE + " é :smile:", evidence=["one\n::error::two"]))
    text = printed(result, "ascii", force_terminal=False)
    assert HOSTILE_SHOWN + " \\xe9 :smile:" in text
    assert "::error" not in text
    assert "\x1b]" not in printed(result, force_terminal=True)


def test_checks_that_were_skipped_for_one_reason_share_a_line():
    reasons = {"data": "no torch", "mine": "no dump", "replicas": "no torch", "collectives": "no torch"}
    text = verdict_text(Result(verdict="pass", not_checked=[NotChecked(name=k, reason=v) for k, v in reasons.items()]))
    assert [line for line in text.splitlines() if line.startswith("skipped")] == [
        "skipped    data, replicas and collectives were not checked: no torch",
        "skipped    mine was not checked: no dump",
    ]


def test_a_further_finding_of_a_kind_shows_its_fix_only_if_that_is_new():
    findings = [
        Finding(kind="metric-mismatch", message=f"value {time}", fix=fix, time=time)
        for time, fix in enumerate(["unpad", "unpad", "gather", "gather"])
    ]
    lines = verdict_text(failed(*findings)).splitlines()
    assert [line.split()[1] for line in lines if line.startswith("  fix")] == ["unpad", "gather"]
    assert lines[lines.index("metric-mismatch  value 2") + 1] == "  fix      gather"
