"""Both runtimes work for a caller who is not root, and whose Python lives under their home folder."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import distlab
import pytest
from distlab.runtimes.scratch import remove_tree
from packaging.requirements import Requirement
from support.jobs import PEERS, PLAIN
from support.needs import require

pytestmark = pytest.mark.needs()

NOBODY, COLLEAGUE, TEAM = 54321, 54322, 54323
JOB = """
tell(uid=os.getuid(), python=sys.executable, home=os.listdir(os.environ["HOME"]))
os.rename("old", "renamed")
__import__("shutil").rmtree("renamed")
write(f"data/{RANK}")
write(os.path.expanduser("~/.cache/file"))
barrier()
assert sorted(os.listdir("data")) == ["0", "1"] and not os.access("/", os.W_OK)
open("model.pt", "w").write("x")
"""


def copy_distributions(name, site, seen):
    seen.add(name.lower())
    distribution = importlib.metadata.distribution(name)
    for file in distribution.files if name != "distlab" else []:
        if ".." not in file.parts and file.locate().exists():
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), site / file)
    for wanted in map(Requirement, distribution.requires or []):
        if wanted.name.lower() not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            copy_distributions(wanted.name, site, seen)


@pytest.fixture(scope="module")
def home():
    """Not under pytest's own folder, which other users cannot enter."""
    folder = Path(tempfile.mkdtemp(prefix="distlab-home-")).resolve()
    base, library = folder / ".python", Path(sysconfig.get_path("stdlib"))
    ignored = shutil.ignore_patterns("test", "*-packages", "config-*", "idlelib", "*.opt-?.pyc")
    shutil.copytree(library, base / "lib" / library.name, ignore=ignored, ignore_dangling_symlinks=True)
    for shared in library.parent.glob("libpython*.so*"):
        shutil.copy(shared, base / "lib")
    (base / "bin").mkdir()
    shutil.copy(os.path.realpath(sys.executable), base / "bin/python3")
    subprocess.run([base / "bin/python3", "-m", "venv", "--without-pip", folder / "venv"], check=True)
    site = folder / "venv/lib" / library.name / "site-packages"
    copy_distributions("distlab", site, set())
    shutil.copytree(Path(distlab.__file__).parent, site / "distlab")
    (folder / "project/old").mkdir(parents=True)
    for name, text in {"old/file": "x", "peers.py": PEERS, "job.py": PLAIN + JOB}.items():
        (folder / "project" / name).write_text(text)
    if os.getuid() == 0:
        subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", folder], check=True)
    yield folder
    remove_tree(folder)


def run_as_user(home, project, runtime, *options, **variables):
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "LD_LIBRARY_PATH": f"{home}/.python/lib"}
    env |= {"DISTLAB_STATE_DIR": f"{home}/state", "DISTLAB_QUEUE": f"{home}/queue", **variables}
    groups = [TEAM, *([os.stat("/var/run/docker.sock").st_gid] if runtime == "docker" else [])]
    command = [home / "venv/bin/python", "-m", "distlab", "run", "--runtime", runtime, "--launcher", "env"]
    return subprocess.run(
        [*command, *options, "--", "python", "job.py"],
        cwd=project,
        env=env,
        capture_output=True,
        text=True,
        **{"user": NOBODY, "group": NOBODY, "extra_groups": groups} if os.getuid() == 0 else {},
    )


@pytest.mark.parametrize("start", ["--cold", "--warm"])
@pytest.mark.parametrize("runtime", ["docker", "namespaces"])
def test_a_planted_bug_is_found_with_its_line(home, runtime, start):
    require(runtime)
    out, python = home / f"{runtime}{start}", home / "venv/bin/python"
    options = [start, "--shared", "data", "--rank-zero-only", "*.pt", "--condition", "nat", "--out", out]
    done = run_as_user(home, home / "project", runtime, *options)
    assert done.returncode == 1, done.stdout + done.stderr
    result = json.loads((out / "result.json").read_text())
    findings = [finding for check in result["checks"] for finding in check["findings"]]
    assert [(each["kind"], each["source"]) for each in findings] == [("non-zero-writer", "job.py:10")], done.stdout
    assert [(note["kind"], note["path"]) for note in result["notes"]] == [("private-disks", "renamed/file")]
    facts = json.loads((out / "logs/main.rank1.log").read_text().removeprefix("FACTS "))
    assert (facts["uid"], facts["python"]) == (os.getuid() or NOBODY, str(python))
    assert sorted(facts["home"]) == [".python", "project", "venv"]
    assert (home / "project/old/file").exists() and not list(home.glob("state/*/*"))


@pytest.mark.sweep
def test_on_kubernetes(home, space):
    copy_distributions("kubernetes", next(home.glob("venv/lib/*/site-packages")), set())
    variables = {name: shutil.copy(file, home / name) for name, file in space.variables.items()}
    for file in variables.values():
        file.chmod(0o644)
    (project := home / "for-pods").mkdir()
    for name, text in {"peers.py": PEERS, "job.py": PLAIN + "barrier(); write('model.pt')"}.items():
        (project / name).write_text(text)
    options = ["--image", space.image(), "--rank-zero-only", "*.pt", "--out", home / "on-pods"]
    done = run_as_user(home, project, "kubernetes", *options, **variables)
    assert done.returncode == 1 and "rank 1 (node1, local rank 0) wrote model.pt" in done.stdout, done
    assert not space.objects("pods") and not list(home.glob("state/*/*"))


def teams_project(folder, body, *files):
    """As on a shared server. Only root can make one without a second group of its own."""
    for name, text in {"peers.py": PEERS, "job.py": PLAIN + body, **dict.fromkeys(files, "old")}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for path in [folder, *folder.rglob("*")]:
        os.chown(path, COLLEAGUE if "theirs" in path.parts else NOBODY, TEAM)
        path.chmod(0o2775 if path.is_dir() else 0o644 if path.name == "private" else 0o664)
    return folder


@pytest.mark.parametrize("runtime", [pytest.param("docker", marks=pytest.mark.sweep), "namespaces"])
def test_a_project_of_a_secondary_group_can_be_written(home, runtime):
    require(runtime, "root")
    body = """
write(f"out/deep/{RANK}")
write("out/log", " and new", "a")
os.replace("out/log", "theirs/log")
os.remove("theirs/old")
write(f"data/{RANK}")
barrier()
assert open("theirs/log").read() == "old and new" and not os.access("theirs/private", os.W_OK)
assert sorted(os.listdir("data")) == ["0", "1", "set"] and not os.path.exists("out/hidden")
"""
    files = ("out/log", "out/hidden", "out/deep/old", "theirs/old", "theirs/private", "data/set")
    project = teams_project(home / f"team-{runtime}", body, *files)
    done = run_as_user(home, project, runtime, "--shared", "data", "--hide", "out/hidden")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (project / "out/log").read_text() == "old" and not list(home.glob("state/*/*"))


@pytest.mark.sweep
def test_a_file_of_a_secondary_group_that_is_too_large_to_copy_is_not_the_jobs_fault(home):
    require("namespaces", "root")
    project = teams_project(home / "team-large", "barrier(); write('model.pt')", "model.pt")
    os.truncate(project / "model.pt", 3 << 30)
    done = run_as_user(home, project, "namespaces")
    assert done.returncode == 3 and "newgrp" in done.stdout, done.stdout + done.stderr
