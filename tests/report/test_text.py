import pytest
from distlab.base.words import spans
from distlab.report.text import for_log, link_to, output_line, printable


def test_no_control_or_surrogate_survives():
    everything = "".join(map(chr, range(0x10000)))
    shown = printable(everything)
    assert len(shown.encode("utf-8").decode().splitlines()) == 1
    assert not {*map(chr, range(32)), *map(chr, range(127, 160)), "\u202e"} - {"\t"} & set(shown)
    assert printable("é\x1b[2J\udcff\n") == "é\\x1b[2J\\xff\\n"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("\x1b[1;31mred\x1b[0m\r\n", "red"),
        ("10%\r50%\r100%\r\x1b[K", "100%"),
        ("\x1b]52;c;aGk=\x07", "\\x1b]52;c;aGk=\\x07"),
        ("x" * 5000, "x" * 1997 + "..."),
    ],
    ids=["colour", "progress-bar", "clipboard", "long"],
)
def test_output_loses_decoration_and_spells_out_other_escapes(line, shown):
    assert output_line(line) == shown


def test_ci_commands_are_broken_and_their_lookalikes_are_not():
    assert for_log("  ::error::x ##[error]y ##vso[a]") == "  : :error::x ## [error]y ## vso[a]"
    assert for_log("c10::Error at ::1 and ::ffff:10.0.0.2") == "c10::Error at ::1 and ::ffff:10.0.0.2"


def test_text_fits_the_encoding_of_its_stream():
    assert for_log("é→", "latin-1") == "é\\u2192"


def test_spans_and_links():
    assert spans([7, 0, 2, 1, 1]) == "0-2, 7"
    assert link_to("javascript:a #\udcff") == "./javascript%3Aa%20%23%FF"
