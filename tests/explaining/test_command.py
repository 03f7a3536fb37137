"""`distlab explain`, as a user meets it."""

import os
import re
import subprocess
import sys

import pexpect
import pytest
from distlab import Check, FindingKind, ScenarioError
from distlab.cli import completion
from distlab.report.explaining.answers import answer
from distlab.report.explaining.catalogue import built_in_checks, built_in_kinds
from distlab.report.explaining.other_names import NOTE_KINDS, REASON_CODES
from support.plugins import install_example, installed, write_package

COMMAND = [sys.executable, "-m", "distlab"]
ENVIRON = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "NO_COLOR", "COLUMNS")}


def distlab(*words, status=0, **environ):
    done = subprocess.run([*COMMAND, *words], env=ENVIRON | environ, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def said(name, width=None):
    return "\n".join(line.plain for line in answer(name, width))


def test_with_no_argument_it_lists_each_kind_on_a_line_under_its_check():
    listing = distlab("explain").stdout
    assert set(re.findall(r"^  ([a-z-]+)  +\w", listing, re.MULTILINE)) >= set(built_in_kinds())
    assert re.search(r"^files\n  write-conflict  +two ranks", listing, re.MULTILINE)


def test_a_pipe_gets_plain_text_with_the_example_intact():
    text = distlab("explain", "write-conflict").stdout
    assert "\x1b" not in text and "```" not in text and "##" not in text and " \n" not in text
    assert '\n    +    torch.save(model.state_dict(), "out/model.pt")\n' in text
    assert "\n    distlab run --shared out -- python train.py\n" in text


@pytest.mark.parametrize("no_color", [{}, {"NO_COLOR": "1"}])
def test_a_terminal_gets_its_own_width_and_a_coloured_example(no_color):
    environ = ENVIRON | {"TERM": "xterm"} | no_color
    with pexpect.spawn(COMMAND[0], [*COMMAND[1:], "explain", "hang"], env=environ, dimensions=(30, 60)) as terminal:
        text = terminal.read().decode()
    assert ("\x1b[32m    +dist.all_reduce(loss)" in text) == (not no_color)
    lines = re.sub(r"\x1b\[\d*m", "", text).splitlines()
    assert 50 < max(len(line) for line in lines if not line.startswith("    ")) <= 60


def test_a_reader_that_leaves_changes_no_status():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "explain"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_misspelt_kind_is_bad_input():
    done = distlab("explain", "write-confict", status=2)
    assert "did you mean 'write-conflict'?" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("drift", "did you mean 'replica-drift'?"),
        ("race", "did you mean 'port-race' or 'read-race'?"),
        ("sampler-pading", "did you mean 'sampler-padding'?"),
        ("", "; `distlab explain` lists them all"),
        ("../" * 2000, "; `distlab explain` lists them all"),
    ],
    ids=range(5),
)
def test_an_unknown_name_gets_advice(typed, advice):
    with pytest.raises(ScenarioError, match=re.escape(advice)):
        said(typed)


@pytest.mark.parametrize("typed", ["WRITE_CONFLICT", "Write-Conflict", "write conflict", "`write-conflict`:"])
def test_other_spellings_are_understood(typed):
    assert said(typed) == said("write-conflict")


@pytest.mark.parametrize("width", [None, 1, 80])
def test_every_name_gets_an_answer_with_no_markup_left(width):
    for name in [None, *completion.kinds_and_checks(), *NOTE_KINDS, *REASON_CODES]:
        assert not re.search(r"```|^#|\x00", said(name, width), re.MULTILINE), name


def test_the_name_of_a_check_lists_its_kinds():
    for check in built_in_checks():
        assert set(re.findall(r"^  ([a-z-]+)  ", said(check.name), re.MULTILINE)) == {x.name for x in check.kinds}
    assert "`checks.rank_zero_only`" in said("rank-zero-only")
    assert "`--skip data`" in said("data") and "`--check resume`" in said("resume")


def test_a_note_and_a_reason_are_told_from_a_finding():
    assert "a kind of note" in said("unordered-read") and "`distlab explain read-race`" in said("unordered-read")
    assert "a reason for the verdict unknown" in said("NO_GPU")


def test_the_example_packages_kinds_are_explained(tmp_path):
    site = install_example(tmp_path)
    assert "\narguments\n  arguments-differ" in distlab("explain", PYTHONPATH=site).stdout
    text = distlab("explain", "arguments-differ", PYTHONPATH=site).stdout
    assert "(check: arguments)" in text and "`--accept arguments-differ`" in text


def test_another_packages_own_words_are_shown_and_kept_inert():
    class Theirs(Check):
        name = "theirs"
        kinds = (
            FindingKind("Odd_Port", "a port is \x1b[2J odd", is_about_a_port=True, explanation="Use [bold]8[/bold]."),
            FindingKind("hang", "another meaning"),
        )

        def judge(self, settings, runs):
            raise NotImplementedError

    with installed(Theirs):
        text = said("odd-port")
        assert r"In short: a port is \x1b[2J odd." in text and "Use [bold]8[/bold]." in text and "`:PORT`" in text
        assert "\x1b" not in said(None) and "`--check theirs`" in said("theirs")
        assert "deadlocked" in said("hang") and "(checks: run, resume, theirs)" in said("hang")
        assert "Odd_Port" in completion.kinds_and_checks()


def test_a_check_that_cannot_be_loaded_says_why(tmp_path):
    site = write_package(tmp_path, "broken", "gone = no_such_module:Gone")
    assert "could not be loaded" in distlab("explain", "gone", status=2, PYTHONPATH=site).stderr
    assert "the check gone" in distlab("explain", PYTHONPATH=site).stdout


def test_tab_completes_a_kind():
    asked = {"_DISTLAB_COMPLETE": "complete_bash", "COMP_WORDS": "distlab explain repl", "COMP_CWORD": "2"}
    assert distlab(**asked).stdout.split() == ["replica-drift", "replicas"]


def test_no_other_command_loads_the_explanations():
    code = "import sys; from distlab.cli.app import build_app; build_app(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "distlab.cli.explain" in modules and "distlab.report.explaining" not in modules
