"""Many clusters at once, on this machine and over ssh."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from distlab.pytest_plugin import remote
from support.needs import require
from support.sessions import plain_job, run_pytest, write_files

pytestmark = pytest.mark.needs("namespaces")

SAME_PORT = """
    assert os.environ["MASTER_PORT"] == "29500"
    if RANK == 0:
        with socket.create_server(("", 29500)) as server:
            assert server.accept()[0].recv(10).decode() == os.environ["SCENARIO"]
            time.sleep(0.5)
    else:
        dial(MASTER, 29500, patience=100).sendall(os.environ["SCENARIO"].encode())
"""


@pytest.mark.parametrize("rounds", [1, pytest.param(10, marks=pytest.mark.sweep)])
def test_eight_scenarios_that_want_one_port_pass_side_by_side(tmp_path, rounds):
    scenario = "jobs: {main: {launcher: env, command: python job.py, env: {SCENARIO: N}}}"
    files = {f"{number}.scenario.yaml": scenario.replace(": N", f": {number}") for number in range(8)}
    project = write_files(tmp_path / "project", plain_job(SAME_PORT) | files)
    for _ in range(rounds):
        session = run_pytest(
            project, "-n4", DISTLAB_RUNTIME="auto" if rounds > 1 else "namespaces", DISTLAB_MAX_RANKS="8"
        )
        assert session.outcomes == {str(number): "passed" for number in range(8)}, session


@pytest.fixture
def ssh_config(tmp_path):
    """The client's settings for a host named `worker`, which is an sshd of this test's own on loopback."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    require("sshd")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server_settings = f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {tmp_path}/host
        AuthorizedKeysFile {tmp_path}/user.pub
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        PermitUserRC no
        SetEnv DISTLAB_QUEUE={tmp_path}/queue
    """
    client_settings = f"""
        Host worker
        HostName 127.0.0.1
        Port {port}
        IdentityFile {tmp_path}/user
        IdentitiesOnly yes
        IdentityAgent none
        UserKnownHostsFile {tmp_path}/known_hosts
        BatchMode yes
    """
    known = f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}"
    write_files(tmp_path, {"sshd_config": server_settings, "ssh_config": client_settings, "known_hosts": known})
    if os.getuid() == 0:
        # Root's sshd needs the empty folder that its service would have made.
        os.makedirs("/run/sshd", exist_ok=True)
    log = tmp_path / "sshd.log"
    with subprocess.Popen([sshd, "-D", "-f", tmp_path / "sshd_config", "-E", log]) as server:
        try:
            while not (log.exists() and "Server listening" in log.read_text()):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield tmp_path / "ssh_config"
        finally:
            server.terminate()


@pytest.mark.parametrize("route", ["checkout", "rsync"])
def test_run_folders_come_back_from_a_worker_over_ssh(tmp_path, ssh_config, route):
    scenario = """
        jobs: {main: {launcher: env, command: python job.py}}
        checks: {rank_zero_only: [model.pt]}
        matrix: {jobs.main.env.WRITER: [0, 1]}
    """
    marked = """
        import pytest

        @pytest.mark.distlab(nodes=1, process_group=False, warm=False)
        def test_marked():
            assert 1 == 2
    """
    job = "barrier()\nif RANK <= int(os.environ['WRITER']): open('model.pt', 'w').write('weights')"
    files = plain_job(job) | {"scenario.yaml": scenario, "test_it.py": marked, "pytest.ini": ""}
    project = write_files(tmp_path / "project", files)
    there = tmp_path / "another-checkout"
    worker = f"ssh=worker//ssh_config={ssh_config}//python={sys.executable}//chdir={there}"
    options = ["--distlab-runtime=namespaces", "--distlab-out=runs"]
    if route == "rsync":
        options += [f"--rsyncdir={project}", str(project)]
    else:
        shutil.copytree(project, there)
    session = run_pytest(project, "-d", "--tx", worker, *options, GITHUB_ACTIONS="true")
    expected = {"scenario[WRITER-0]": "passed", "scenario[WRITER-1]": "failed", "test_marked": "failed"}
    assert session.outcomes == expected, session

    for case in session.cases.values():
        assert case.folder.parent == project / "runs"
        assert json.loads((case.folder / "result.json").read_text())["folder"] == str(case.folder)
        assert str(there) in (case.folder / "scenario.yaml").read_text()
        assert case.outcome == "passed" or f"run folder {case.folder}" in case.text
        assert (case.folder / "report.html").is_file()
    (model,) = Path(session.cases["scenario[WRITER-1]"].folder, "files/node1").rglob("model.pt")
    assert model.read_text() == "weights"
    assert "::error file=job.py,line=3," in session.output


def test_a_folder_that_is_too_large_loses_its_largest_files(tmp_path, monkeypatch):
    write_files(tmp_path, {"result.json": "{}", "files/model.pt": "0" * 100})
    monkeypatch.setattr(remote, "MOST_BYTES", 50)
    with zipfile.ZipFile(io.BytesIO(remote.pack_folder(str(tmp_path)))) as archive:
        assert archive.namelist() == ["result.json", "left-behind.txt"]
        assert b"model.pt" in archive.read("left-behind.txt")
