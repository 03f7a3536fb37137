"""`--keep-warm`. The nodes' Python is a bare environment, so no test waits for torch."""

import json
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import WAITS_FOR_GO
from support.kept import family_of, footprint, has_ended, pid_in
from support.sessions import plain_job, run_pytest, write_files

# Forks of one interpreter hash a string alike, and no other process does.
TELLS_ITS_ORIGIN = "barrier(); import library; tell(origin=hash('x'), version=library.VERSION)"
KEEP = ("--keep-warm", "5m")


@pytest.fixture
def packages(cli, bare_python):
    (bare_python / "library.py").write_text("VERSION = 1\n")
    cli.job(TELLS_ITS_ORIGIN, warm=["library"])
    return bare_python


def facts_in(output):
    return json.loads(re.search(r"rank 0 \| FACTS (.*)", output)[1])


def test_later_commands_and_pytest_use_the_kept_interpreters_until_clean(cli, packages, tmp_path):
    first = cli("run", *KEEP)
    pid, origin = pid_in(first), facts_in(first)["origin"]
    assert "until idle for 5 min" in first
    second = cli("run", *KEEP)
    assert (pid_in(second), facts_in(second)["origin"]) == (pid, origin)
    assert facts_in(cli("run"))["origin"] == origin
    assert facts_in(cli("run", "--cold"))["origin"] != origin

    own = {name: cli.environ[name] for name in ("DISTLAB_STATE_DIR", "DISTLAB_PYTHON")}
    folder = run_pytest(cli.path, "scenario.yaml", **own).cases.popitem()[1].folder
    assert str(origin) in (folder / "logs/train.rank0.log").read_text()

    family = family_of(pid)
    assert f"removed the warm interpreters of process {pid}" in cli("clean", "--runtime", "namespaces")
    cli.wait_until(lambda: all(map(has_ended, family)))
    assert cli.scratch_folders() == []
    assert facts_in(cli("run"))["origin"] != origin and cli.scratch_folders() == []


def test_the_flag_makes_a_run_warm_and_the_process_ends_when_idle(cli, bare_python):
    cli.job("barrier(); time.sleep(1.5)")
    output = cli("run", "--keep-warm", "1s")
    assert "warm start" in output
    cli.wait_until(lambda: has_ended(pid_in(output)))
    assert cli.scratch_folders() == []


def test_pytests_workers_share_one_process(cli, bare_python, tmp_path):
    scenario = json.dumps({"jobs": {"main": {"launcher": "env", "command": "python job.py"}}})
    files = plain_job("barrier(); tell(origin=hash('x'))") | {f"{n}.scenario.yaml": scenario for n in range(4)}
    own = {name: cli.environ[name] for name in ("DISTLAB_STATE_DIR", "DISTLAB_PYTHON")}
    session = run_pytest(write_files(tmp_path / "suite", files), "-n", "2", "--distlab-keep-warm", "5m", **own)
    logs = list(Path(session.folder).glob(".distlab/**/main.rank0.log"))
    assert session.status == 0 and len(logs) == 4, session
    assert len({log.read_text() for log in logs}) == len(cli.scratch_folders()) == 1
    refusal = run_pytest(tmp_path / "suite", "--distlab-keep-warm", "soon")
    assert refusal.status == 4 and "takes a time above 0" in refusal.output


@pytest.mark.parametrize("change", ["installed", "edited in place"])
def test_a_change_to_the_packages_discards_it(cli, packages, change):
    first = cli("run", *KEEP)
    if change == "installed":
        (packages / "another-1.0.dist-info").mkdir()
    else:
        (packages / "library.py").write_text("VERSION = 22\n")
    second = cli("run", *KEEP)
    assert facts_in(second)["origin"] != facts_in(first)["origin"]
    assert facts_in(second)["version"] == (1 if change == "installed" else 22)
    cli.wait_until(lambda: has_ended(pid_in(first)))
    assert pid_in(cli("run", *KEEP)) == pid_in(second)


def test_an_edit_to_the_project_takes_effect_and_discards_nothing(cli, packages):
    cli.job("barrier(); import helper; tell(value=helper.VALUE)", warm=["helper"])
    pids = set()
    for value in (1, 2):
        cli.write("helper.py", f"VALUE = {value}")
        output = cli("run", *KEEP)
        assert facts_in(output) == {"value": value}
        pids.add(pid_in(output))
    assert len(pids) == 1


@pytest.mark.parametrize("warm", [["library"], True], ids=["listed", "learned"])
def test_a_lock_that_a_library_made_on_import_is_each_ranks_own(cli, packages, warm):
    (packages / "library.py").write_text("import multiprocessing, time\nLOCK = multiprocessing.Lock()\ntime.sleep(0.1)")
    cli.job("import library; assert library.LOCK.acquire(False); barrier()", warm=warm)
    for _ in range(3):
        cli("run", *KEEP)


def test_a_disk_that_was_mounted_since_is_seen(cli, bare_python):
    cli.job("barrier(); tell(data=os.listdir('../data'))", cluster={"mounts": ["../data"]})
    (cli.path.parent / "data").mkdir()
    script = """set -e; "$0" run --keep-warm 5m; mount -t tmpfs none ../data; touch ../data/new
        "$0" run --keep-warm 5m; "$0" clean --runtime namespaces"""
    command = ["unshare", "-rm", "sh", "-c", script, str(Path(sys.executable).with_name("distlab"))]
    done = subprocess.run(command, cwd=cli.path, env=cli.environ, capture_output=True, text=True, timeout=120)
    assert re.findall(r'rank 0 \| FACTS {"data": (.*)}', done.stdout) == ["[]", '["new"]'], done


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_it_mid_run_gives_unknown_and_leaves_nothing(cli, packages, number):
    pid = pid_in(cli("run", *KEEP))
    cli.job(WAITS_FOR_GO)
    run = cli.start("run", *KEEP, "--out", "killed")
    cli.read_until(run, "waiting")
    family = family_of(pid)
    os.kill(pid, number)
    assert run.wait() == 3 and cli.result("killed")["verdict"] == "unknown"
    assert "kept warm" not in run.stdout.read()
    cli.wait_until(lambda: all(map(has_ended, family)))
    assert cli.scratch_folders() == []


def test_it_survives_a_killed_lab_and_a_killed_interpreter(cli, packages):
    pid = pid_in(cli("run", *KEEP))
    at_rest, (kept,) = footprint(pid), cli.scratch_folders()
    cli.job(WAITS_FOR_GO, warm=["library"])
    run = cli.start("run")
    cli.read_until(run, "waiting")
    run.kill()
    cli.wait_until(lambda: footprint(pid).processes <= at_rest.processes)
    templates = [each for each, command in family_of(pid).items() if "probe.warm" in command]
    for each in templates:
        os.kill(each, signal.SIGKILL)
    cli.wait_until(lambda: all(map(has_ended, templates)))
    cli.job(TELLS_ITS_ORIGIN, warm=["library"])
    output = cli("run", *KEEP)
    assert templates and pid_in(output) == pid and "started cold" not in output and cli.scratch_folders() == [kept]


def test_clean_lets_a_run_on_it_finish(cli, packages):
    pid = pid_in(cli("run", *KEEP))
    cli.job(WAITS_FOR_GO)
    run = cli.start("run", "--warm", "--out", "going")
    cli.read_until(run, "waiting")
    assert str(pid) in cli("clean", "--runtime", "namespaces")
    cli("shell", "going", "--", "touch", "go")
    assert run.wait() == 0, run.stdout.read()
    cli.wait_until(lambda: has_ended(pid))


def test_only_its_user_can_reach_it_and_it_holds_none_of_their_variables(cli, packages):
    pid = pid_in(cli("run", *KEEP, A_TOKEN="not-for-keeping"))
    (folder,) = cli.scratch_folders()
    for path in (folder.parent, folder, *folder.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert not any(b"not-for-keeping" in Path(f"/proc/{each}/environ").read_bytes() for each in family_of(pid))


def test_a_job_is_not_served_even_if_it_sees_the_socket(cli, bare_python):
    """A folder on the library path is in the nodes as it is, sockets and all."""
    cli.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(cli.state)]))
    cli.state.mkdir()
    cli.job(f"""
        import glob
        barrier()
        os.chdir(os.path.dirname(*glob.glob("{cli.state}/*/*/keeper.sock")))
        line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        line.connect("keeper.sock")
        held = [os.path.realpath(each) for each in glob.glob("/proc/self/fd/*")]
        tell(greeting=line.recv(100).decode(), has_ledger="ledger" in str(held))
    """)
    assert facts_in(cli("run", *KEEP)) == {"greeting": "", "has_ledger": False}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--keep-warm", "soon"], "takes a time above 0"),
        (["--keep-warm", "0"], "takes a time above 0"),
        ([*KEEP, "--cold"], "cannot go with --cold"),
        ([*KEEP, "--no-watch"], "cannot go with --cold, --no-watch"),
    ],
)
def test_bad_usage_starts_nothing(cli, words, reason):
    cli.job("barrier()")
    assert reason in cli("run", *words, status=2) and cli.scratch_folders() == []


def test_on_docker_it_says_that_nothing_is_kept(cli, packages):
    assert "nothing is kept warm" in cli("run", *KEEP, DISTLAB_RUNTIME="docker") and cli.scratch_folders() == []
