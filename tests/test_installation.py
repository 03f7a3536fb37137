"""The lab as a user installs it: in a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv

import pytest
from support.manual import CHECKOUT, DOCS, FIRST_AUDIT, blocks_of, change, readme_command

pytestmark = pytest.mark.needs("git", "namespaces")


def run(*argv, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    # pip fetches nothing, and builds with the hatchling that is here. It reads the second variable inside out.
    env |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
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


def install(repository, tmp_path, source):
    """Makes the environment `env` and the empty folder `work`. Returns the former's folder of packages."""
    work = tmp_path / "work"
    work.mkdir()
    venv.create(tmp_path / "env", symlinks=True, with_pip=source == "folder")
    # This lends the libraries, and not the checkout's distlab: a folder named this way has its .pth files ignored.
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    pip = (tmp_path / "env/bin/python", "-m", "pip")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, cwd=work)
        run(*pip, "install", "--ignore-installed", "--no-deps", *tmp_path.glob("distlab-*.whl"), cwd=work)
    elif source == "git":
        run(*pip, "install", "--ignore-installed", "--no-deps", f"git+{repository.as_uri()}", cwd=work)
    else:
        (tmp_path / "path/to").mkdir(parents=True)
        (tmp_path / "path/to/distlab").symlink_to(repository)
        program, *words = readme_command("pip install").split()
        run(tmp_path / "env/bin" / program, *words, cwd=tmp_path)
    return site


@pytest.mark.parametrize("source", ["wheel", "git", "folder"])
def test_ddp_passes_once_installed(repository, tmp_path, source):
    site, work = install(repository, tmp_path, source), tmp_path / "work"

    # All ways install one wheel, so training once is enough. A warm start needs more of the package than a cold one.
    cold = ["--launcher", "env", "--independent", "--set", "checks={}", "--", "python", "-c", "import distlab"]
    warm = ["--warm", "--skip", "gradients", "--skip", "evaluation"]
    options = ["--runtime", "namespaces", "--out", "run", *(warm if source == "wheel" else cold)]
    run(tmp_path / "env/bin/distlab", "run", "ddp", *options, cwd=work)

    assert json.loads((work / "run/result.json").read_text())["verdict"] == "pass"
    assert f"{site}/distlab/bundled/scenarios/ddp" in (work / "run/scenario.yaml").read_text()
    assert "<script" in (work / "run/report.html").read_text()
    assert (site / "distlab/bundled/compose/Dockerfile").is_file()
    assert "Why it matters" in run(tmp_path / "env/bin/distlab", "explain", "hang", cwd=work)


@pytest.mark.sweep
@pytest.mark.needs("torch")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_whole_ddp_scenario_and_an_audit_pass_once_installed(repository, tmp_path, source):
    install(repository, tmp_path, source)
    distlab, work = tmp_path / "env/bin/distlab", tmp_path / "work"
    assert "PASS  no findings" in run(distlab, "run", "ddp", cwd=work)

    shutil.copy(FIRST_AUDIT / "train.py", work)
    (fix,) = [block for _, language, block in blocks_of(DOCS / "start/first-audit.md") if language == "diff"]
    change(work / "train.py", fix)
    run(distlab, "audit", "--out", "audit", "--", "python", "train.py", cwd=work)
    result = json.loads((work / "audit/result.json").read_text())
    assert (result["verdict"], result["not_checked"]) == ("pass", [])
    assert {"resume", "gradients", "evaluation"} <= {check["name"] for check in result["checks"]}
