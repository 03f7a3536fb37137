"""`distlab watch`."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.kept import family_of, has_ended

RIGHT = "barrier()\nif RANK == 0: write('out/model.pt')\ntell(origin=hash('x'))"
WRONG = "barrier()\nwrite('out/model.pt')\ntell(origin=hash('x'))"
SHARED = {"shared": ["out"]}


def next_verdict(cli, watch):
    return cli.read_until(watch, r"(?m)^watching ")


def news_in(output):
    return re.findall(r"(?m)^(new|fixed|still|not seen) +([\w-]+)", output)


def test_each_save_gets_a_verdict_with_what_is_new_and_what_is_fixed(cli, bare_python):
    cli.job(RIGHT, cluster=SHARED)
    watch = cli.start("watch", "run")
    first = next_verdict(cli, watch)
    assert "PASS" in first and "warm start" in first and news_in(first) == []
    steps = [
        (WRONG, "FAIL", [("new", "write-conflict")]),
        ("pass\npass\n" + WRONG, "FAIL", [("still", "write-conflict")]),
        ("raise ValueError\n" + WRONG, "FAIL", [("new", "rank-failed"), ("not seen", "write-conflict")]),
        (RIGHT, "PASS", [("fixed", "rank-failed"), ("fixed", "write-conflict")]),
    ]
    for body, verdict, news in steps:
        cli.job(body, cluster=SHARED)
        output = next_verdict(cli, watch)
        assert verdict in output and news_in(output) == news and re.search(r"changed .*job.py", output), output
    for same in (r'rank 0 \| FACTS {"origin.*', r"seed \d+"):
        assert re.search(same, first)[0] in output

    family = family_of(watch.pid)
    watch.send_signal(signal.SIGINT)
    assert watch.wait() == 130 and len(family) > 2
    cli.wait_until(lambda: all(map(has_ended, family)))
    assert cli.scratch_folders() == []


@pytest.mark.parametrize("more", [[], ["--repeat", "2", "-j", "2"]], ids=["one", "batch"])
def test_an_edit_drops_the_run_that_it_outdates(cli_on_each_runtime, bare_python, more):
    cli = cli_on_each_runtime
    cli.job("barrier(); print('asleep'); time.sleep(600)")
    watch = cli.start("watch", "-v", "--out", "runs", *more)
    cli.read_until(watch, "asleep")
    cli.job("barrier()")
    output = next_verdict(cli, watch)
    assert "dropped" in output and re.findall(r"(?m)^(PASS|FAIL|UNKNOWN)", output) == ["PASS"], output
    (left,) = (cli.path / "runs").iterdir()
    assert cli.result(left)["verdict"] == "pass"


def test_data_mounts_modules_and_the_scenario_are_followed_wherever_they_are(cli, bare_python, tmp_path):
    """Each is replaced, as editors do, by a file of the same size and time."""
    files = {"deep/data.txt": cli.path, "mounted/data.txt": tmp_path, "single.txt": tmp_path, "lib/far.py": tmp_path}

    def save(path, text):
        path.parent.mkdir(exist_ok=True)
        (draft := tmp_path / "draft").write_text(text)
        os.utime(draft, (1e9, 1e9))
        draft.replace(path)

    for name, folder in files.items():
        save(folder / name, "0")
    paths = [str(folder / name) for name, folder in files.items()]
    cli.job(f"barrier(); tell(read=''.join(open(path).read() for path in {paths}) + os.environ['LAST'])")
    scenario = {
        "project": str(cli.path),
        "cluster": {"mounts": ["../mounted", "../single.txt"]},
        "jobs": {"main": {"launcher": "env", "command": "python job.py", "env": {"LAST": "0"}}},
    }
    save(tmp_path / "far.yaml", json.dumps(scenario))
    watch = cli.start("watch", "run", tmp_path / "far.yaml", PYTHONPATH=str(tmp_path / "lib"))
    assert '"00000"' in next_verdict(cli, watch)
    for count, path in enumerate(paths, 1):
        save(Path(path), "1")
        assert f'"{"1" * count:0<5}"' in next_verdict(cli, watch)
    save(tmp_path / "far.yaml", "jobs: [")
    assert "far.yaml" in (output := next_verdict(cli, watch)) and "distlab: " in output and "PASS" not in output
    save(tmp_path / "far.yaml", json.dumps(scenario).replace('"0"', '"1"'))
    assert '"11111"' in next_verdict(cli, watch)
    shutil.rmtree(tmp_path / "mounted")
    assert "cannot mount" in cli.read_until(watch, r"(?s)cannot mount.*\nwatching ")
    save(tmp_path / "mounted/data.txt", "2")
    cli.read_until(watch, r'(?s)"12111".*\nwatching ')
    save(tmp_path / "mounted/data.txt", "3")
    assert '"13111"' in next_verdict(cli, watch)


def test_what_cannot_change_the_verdict_starts_no_run(cli, bare_python):
    cli.job("barrier()", cluster={"hide": ["*.bin"]})
    cli.write("env/pyvenv.cfg", "")
    piped = cli.start("watch", "--junit", "junit.xml", "--out", "runs")
    watch = subprocess.Popen(["tee", "output.txt"], cwd=cli.path, stdin=piped.stdout, stdout=subprocess.PIPE, text=True)
    cli.started.append(watch)
    next_verdict(cli, watch)
    for name in (".git/index", "__pycache__/a.pyc", ".job.py.swp", "job.py~", "4913", "env/lib/a.py", "big.bin"):
        cli.write(name, "x")
    cli("run", "--out", cli.path / ".distlab/another")
    cli.write("notes.txt", "x")
    output = next_verdict(cli, watch)
    assert re.findall(r"(?m)^(changed|dropped) +(.*)", output) == [("changed", "notes.txt")], output
    assert sorted(path.name for path in (cli.path / "runs").iterdir()) == ["1", "2"]


def test_a_file_whose_name_is_not_utf8_does_not_end_it(cli, bare_python):
    cli.job("barrier(); tell(files=len(os.listdir('data')))")
    cli.write("data/a", "")
    watch = cli.start("watch")
    next_verdict(cli, watch)
    for count, name in enumerate((os.fsdecode(b"caf\xe9"), "b"), 2):
        cli.write(f"data/{name}", "")
        cli.read_until(watch, rf'(?s)"files": {count}.*\nwatching ')


def test_an_upgraded_library_is_imported_again(cli, bare_python):
    (bare_python / "library.py").write_text("VERSION = 1\n")
    cli.job("barrier(); import library; print('version', library.VERSION)", warm=["library"])
    watch = cli.start("watch")
    assert "version 1" in next_verdict(cli, watch)
    (bare_python / "library.py").write_text("VERSION = 22\n")
    (cli.path / "job.py").touch()
    assert "version 22" in next_verdict(cli, watch)


def test_an_audit_is_watched_in_a_terminal(cli, bare_python):
    cli.job(WRONG)
    terminal = cli.in_terminal("watch", "audit", "--set", "audit.clusters=false", "--shared", "out")
    terminal.expect(r"(?s)fails.*files.*watching")
    cli.job(RIGHT)
    terminal.expect(r"(?s)holds.*files.*fixed +write-conflict.*watching")
    terminal.sendintr()
    assert terminal.exit_status() == 130


@pytest.mark.parametrize(
    ("words", "reason"), [(["--keep"], "cannot go with `watch`"), (["absent"], "no such scenario")]
)
def test_bad_usage_is_refused_at_once(cli, words, reason):
    cli.job("barrier()")
    assert reason in cli("watch", "run", *words, status=2)
