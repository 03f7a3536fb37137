"""Exported files, run by a real Compose."""

import json
import os
import secrets
import subprocess
import sys

import pytest
from distlab.compose.bundled import bundled_files
from distlab.scenario.loading.bundled import bundled_folder
from ruamel.yaml import YAML
from support.images import compose_program, python_image, torch_image
from support.jobs import PEERS, PLAIN


def export(folder, *words, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "distlab", "compose", *words], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def compose(project):
    """Runs Compose in the project, and afterwards removes what it made."""
    name = f"distlab-test-{secrets.token_hex(4)}"

    def compose(*words, status=0):
        argv = [compose_program(), "--project-name", name, *words]
        done = subprocess.run(argv, cwd=project.path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == status, done.stdout
        return done.stdout

    yield compose
    compose("down", "--volumes", "--rmi", "local", "--timeout", "0")


def statuses(compose):
    return compose("ps", "--all", "--format", "{{.ExitCode}}").split()


def test_ddp_runs_to_success_without_the_lab(project, compose):
    assert "Left out: all watching and checks" in export(project.path, "ddp", "--ranks-per-node", "1")
    output = compose("up")
    assert "validation loss" in output and statuses(compose) == ["0", "0"], output


@pytest.mark.needs("torch")
def test_ddp_leaves_no_gloo_thread_that_could_abort_its_exit(tmp_path):
    """The lab waits for such threads, and Compose does not."""
    script = """if True:
        import pathlib, train
        train.main()
        print("threads:", [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")])
    """
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    on_cpu = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    env = os.environ | alone | on_cpu | {"PYTHONPATH": str(bundled_folder("scenarios") / "ddp")}
    output = subprocess.check_output([sys.executable, "-Bc", script], cwd=tmp_path, env=env, text=True)
    assert "gloo" not in output.partition("threads:")[2]


SEVERAL_JOBS = """
    cluster: {image: IMAGE, shared: [data], hide: [hidden.txt], conditions: [port-thief]}
    jobs:
      server:
        command: [python, -c, "import time; print('token is $DISTLAB_NODE:5'); time.sleep(600)"]
        nodes: [node1]
        background: true
        ready: {output: "token is (?P<TOKEN>.+)"}
      web: {command: python -m http.server 8000, nodes: [node0], background: true, ready: {port: 8000}, after: server}
      train:
        command: [python, job.py, $TOKEN, 'a "b" $UNSET é']
        launcher: env
        ranks_per_node: [1, 2]
        after: web
        env: {SWITCH: "on", MINE: "rank-$RANK"}
        pass_env: [SECRET]
      report:
        command: sh -c 'echo $(scontrol show hostnames) $SLURM_PROCID saw $(ls data); exit $FAIL'
        launcher: slurm
        after: train
        pass_env: [FAIL]
"""
JOB = """
import distlab
distlab.record("loss", 1)
socket.create_connection(("node0", 8000)).close()
write(f"data/{RANK}"), write(NODE), barrier()
names = [name for name in sorted(os.listdir()) if name.startswith(("node", "hidden"))]
print(RANK, names, sys.argv[1:], *map(os.environ.get, ("SWITCH", "MINE", "SECRET")))
"""


def test_jobs_keep_their_order_disks_and_variables_and_a_failure_fails_every_node(project, compose, monkeypatch):
    project.write("scenario.yaml", SEVERAL_JOBS.replace("IMAGE", python_image()))
    for name, text in {"peers.py": PEERS, "job.py": PLAIN + JOB, "data/old": "", "hidden.txt": ""}.items():
        project.write(name, text)
    monkeypatch.setenv("SECRET", "hunter22")
    assert "the conditions" in export(project.path, ".")
    assert "hunter22" not in (project.path / "compose.yaml").read_text()

    monkeypatch.setenv("FAIL", "0")
    output = compose("up")
    assert statuses(compose) == ["0", "0"], output
    assert """2 ['node1'] ['node1:5', 'a "b" $UNSET é'] on rank-2 hunter22""" in output
    assert "node0 node1 1 saw 0 1 2 old" in output
    assert os.listdir(project.path / "data") == ["old"]

    monkeypatch.setenv("FAIL", "7")
    assert "job report exited with 7" in (output := compose("up"))
    assert statuses(compose) == ["1", "1"], output


def test_a_file_of_the_users_is_neither_overwritten_nor_hidden(project):
    theirs = project.write("docker-compose.yml", "services: {}\n")
    assert "--out" in export(project.path, "--", "python", "x.py", status=2)
    assert "--out" in export(project.path, "--out", theirs.name, "--", "python", "x.py", status=2)
    assert os.listdir(project.path) == [theirs.name] and theirs.read_text() == "services: {}\n"
    assert "python x.py" in export(project.path, "--out", "-", "--", "python", "x.py")


def test_a_batch_script_is_refused(project):
    project.write("job.sbatch", "#!/bin/sh\n#SBATCH --nodes=2\nsrun hostname\n")
    assert "--launcher slurm" in export(project.path, "--launcher", "sbatch", "--", "job.sbatch", status=2)


@pytest.mark.needs("compose")
def test_the_bundled_files_are_current_and_valid():
    files = bundled_files()
    on_disk = {path: path.read_text() for path in bundled_folder("compose").glob("*.yaml")}
    assert on_disk == files, "run `python -m distlab.compose.bundled`"
    for path, text in files.items():
        subprocess.run([compose_program(), "--file", path, "config", "--quiet"], check=True)
        assert str(bundled_folder("compose").parent) + "/" not in text


@pytest.mark.sweep
def test_the_bundled_ddp_file_builds_its_image_and_runs(compose):
    file = ("--file", bundled_folder("compose") / "ddp.yaml")
    compose(*file, "build", "--build-arg", f"CPU_BASE={torch_image()}")
    assert "validation loss" in compose(*file, "up", "--no-build", "--exit-code-from", "node0")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["partition", "hivemind", "tune"])
def test_exported_ray_and_hivemind_commands_succeed(project, name):
    """These libraries run only where the lab has cut every route out, so a cluster stands in for Compose."""
    text = (bundled_folder("compose") / f"{name}.yaml").read_text().replace("$$", "$")
    services, folder = YAML().load(text)["services"], str(bundled_folder("scenarios") / name)
    plan = json.loads(services["node0"]["environment"]["DISTLAB_PLAN"])
    plan |= {"project": folder, "state": "/state", "kit": "/tmp/kit", "folders": ["/tmp/kit"], "private": {}}
    plan["files"] = {path: text for path, text in plan["files"].items() if path.endswith(".yaml")}
    settings = {"env": {"DISTLAB_PLAN": json.dumps(plan)}, "launcher": "per-node", "independent": True}
    script = project.write("node.py", services["node0"]["entrypoint"][-1])
    commands = project.write("commands.json", json.dumps({node: each["command"] for node, each in services.items()}))
    start = f"import json, os, runpy, sys; sys.argv[1:] = json.load(open('{commands}'))[os.uname()[1]]; "
    job = settings | {"command": ["python", "-c", f"{start}runpy.run_path('{script}', run_name='__main__')"]}
    cluster = {"nodes": len(services), "shared": ["/state"], "mounts": [folder]}
    run = project.run({"cluster": cluster, "jobs": {"main": job}}, watched=False)
    assert all("every job succeeded" in run.log(rank) for rank in range(len(services))), run
