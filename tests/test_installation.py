"""The lab as a user installs it: in a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("git", "namespaces")

CHECKOUT = Path(__file__).resolve().parent.parent


def run(*argv, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the working tree would hold."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", "--all", cwd=copy)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    run("git", *author, "commit", "--quiet", "--message", "Test", cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_ddp_passes_once_installed(repository, tmp_path, source):
    python, work = tmp_path / "env/bin/python", tmp_path / "work"
    venv.create(tmp_path / "env", symlinks=True)
    work.mkdir()
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, cwd=work)
        (requirement,) = tmp_path.glob("distlab-*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=work)
    # This lends the libraries, and not the checkout's distlab: a folder named this way has its .pth files ignored.
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    # Both ways install one wheel, so training once is enough. A warm start needs more of the package than a cold one.
    cold = ["--launcher", "env", "--independent", "--set", "checks={}", "--", "python", "-c", "import distlab"]
    warm = ["--warm", "--skip", "gradients", "--skip", "evaluation"]
    options = ["--runtime", "namespaces", "--out", "run", *(warm if source == "wheel" else cold)]
    run(tmp_path / "env/bin/distlab", "run", "ddp", *options, cwd=work)

    assert json.loads((work / "run/result.json").read_text())["verdict"] == "pass"
    assert f"{site}/distlab/bundled/scenarios/ddp" in (work / "run/scenario.yaml").read_text()
    assert "<script" in (work / "run/report.html").read_text()
    assert (site / "distlab/bundled/compose/Dockerfile").is_file()
