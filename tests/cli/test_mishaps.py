"""Closed and full outputs, an early Ctrl-C, and lists where one value is taken."""

import os
import subprocess
import sys

import pytest
from distlab.base.errors import ScenarioError
from distlab.cli import commas
from support.needs import require

sweep = pytest.mark.sweep


def in_shell(cli, line, *wrapper):
    require("namespaces")
    env = cli.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    done = subprocess.run([*wrapper, "sh", "-c", line], cwd=cli.path, env=env, capture_output=True, text=True)
    assert "Traceback" not in done.stdout + done.stderr and cli.scratch_folders() == [], done
    return done


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("distlab run <&- >&- 2>&-", 1),
        ("distlab schema > /dev/full", 3),
        pytest.param("distlab run > /dev/full", 1, marks=sweep),
        pytest.param("distlab list >&-", 0, marks=sweep),
        pytest.param("distlab run --nodes 0 2>&-", 2, marks=sweep),
        pytest.param("distlab schema | head -1", 0, marks=sweep),
    ],
)
def test_output_that_goes_nowhere(cli, line, status):
    cli.job("barrier(); print('up'); assert RANK")
    assert in_shell(cli, line).returncode == status


@pytest.mark.parametrize("options", ["", *(pytest.param(each, marks=sweep) for each in ("--repeat 2", "--debug"))])
def test_a_run_folder_on_a_disk_that_is_full_already(cli, options):
    require("unshare")
    cli.job("barrier()")
    fill = "mkdir disk && mount -t tmpfs -o size=4k small disk && head -c 4096 /dev/zero > disk/filler"
    done = in_shell(cli, f"{fill}; distlab run --out disk/run {options}; echo $? $(ls disk)", "unshare", "-Urm")
    assert "No space left" in done.stdout + done.stderr and done.stdout.endswith("3 filler\n"), done


INTERRUPTING = """
import os, signal, sys

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def on_event(event, arguments):
    if event in ("import", "open", "os.mkdir") and str(arguments[0]).endswith({moment!r}) and not done:
        done.append(True)
        {how}

done = []
sys.addaudithook(on_event)
from distlab.cli import main
main()
"""


@pytest.mark.parametrize(
    ("moment", "how"),
    [
        ("typer", "signal.raise_signal(signal.SIGINT)"),
        ("history.jsonl", "signal.raise_signal(signal.SIGINT)"),
        pytest.param("distlab.lab.runner", "Finalized()", marks=sweep),
    ],
)
def test_an_early_ctrl_c(cli, moment, how):
    cli.job("time.sleep(999)")
    cli.write("early.py", INTERRUPTING.format(moment=moment, how=how))
    assert in_shell(cli, "python early.py run --out run").returncode == 130
    assert not (cli.path / "run").exists() or cli.result("run")["interrupted"]


def test_a_list_of_folders_is_questioned_before_anything_starts(cli):
    cli.job("")
    assert "--shared out --shared logs?" in cli("run", "--shared", "out,logs", status=2)
    assert not (cli.path / ".distlab").exists()


def question(project, option, value):
    commas.question_names({option: [value]})
    commas.question_paths({option: [value]}, str(project))


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [
        ("mount", "~/data,~/models", "--mount '~/data' --mount '~/models'"),
        ("private", "/scratch/, /cache/", "--private /scratch/ --private /cache/"),
        ("hide", "out,*.pt", "--hide out --hide '*.pt'"),
        ("rank_zero_only", "out/*.{pt,json}", "--rank-zero-only 'out/*.pt' --rank-zero-only 'out/*.json'"),
        ("pass_env", "A,B", "--pass-env A --pass-env B"),
        ("env", "A,B", "--env A --env B"),
    ],
)
def test_other_lists_are_questioned(tmp_path, option, value, advice):
    with pytest.raises(ScenarioError) as refusal:
        question(tmp_path, option, value)
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("shared", "a,b"),
        ("shared", "a,b/new"),
        ("shared", "runs/lr=0.1,batch=8"),
        ("hide", "*,b"),
        ("rank_zero_only", "a,b/*.pt"),
        ("rank_zero_only", "c[,]d.pt"),
        ("env", "DEVICES=0,1"),
        ("condition", "busy-ports=80,81"),
    ],
)
def test_a_comma_that_is_meant_is_taken(tmp_path, capsys, option, value):
    (tmp_path / "a,b").mkdir()
    question(tmp_path, option, value)
    assert capsys.readouterr().err == ""
