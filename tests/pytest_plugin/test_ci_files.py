"""The shipped CI files. No test here reaches GitHub or GitLab: their steps run in a local shell."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support.needs import program
from support.sessions import plain_job, write_files

ROOT = Path(__file__).parents[2]
WORKFLOWS = [ROOT / ".github/workflows/ci.yml", ROOT / "docs/examples/github-actions.yml"]
FILES = {
    **plain_job("barrier()\nif RANK <= int(os.environ['WRITER']): write('model.pt')"),
    "scenario.yaml": """
        jobs: {main: {launcher: env, command: python job.py}}
        checks: {rank_zero_only: [model.pt]}
        matrix: {jobs.main.env.WRITER: [0, 1]}
    """,
}


def load(path):
    return YAML(typ="safe").load(path)


def shell(script, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GITHUB_"))}
    own = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "DISTLAB_RUNTIME": "namespaces"}
    own["DISTLAB_QUEUE"] = f"{folder}.queue"
    return subprocess.run(["bash", "-ec", script], cwd=folder, env=inherited | own | variables).returncode


@pytest.mark.needs("actionlint")
def test_the_workflows_are_clean_under_actionlint():
    done = subprocess.run([program("actionlint"), *WORKFLOWS], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_the_workflow_names_targets_and_a_matrix_that_exist():
    workflow = load(WORKFLOWS[0])
    targets = re.findall(r"run: make ([\w-]+)", WORKFLOWS[0].read_text())
    for target in [*targets, *workflow["jobs"]["long"]["strategy"]["matrix"]["target"]]:
        assert subprocess.run(["make", "--dry-run", target], cwd=ROOT, capture_output=True).returncode == 0, target
    assert load(ROOT / workflow["env"]["SCENARIO"] / "scenario.yaml")["matrix"]


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
@pytest.mark.needs("namespaces")
def test_the_job_matrix_runs_each_cell(tmp_path, path):
    scripts = {step.get("id"): step.get("run") for job in load(path)["jobs"].values() for step in job["steps"]}
    project, output = write_files(tmp_path / "project", FILES), tmp_path / "output"
    assert shell(scripts["list"], project, SCENARIO=".", GITHUB_OUTPUT=str(output)) == 0
    (line,) = output.read_text().splitlines()
    cells = [each["cell"] for each in json.loads(line.removeprefix("matrix="))["include"]]
    statuses = [
        shell(scripts["run"], project, SCENARIO=".", CELL=each, RUNNER_TEMP=f"{tmp_path}/{each}") for each in cells
    ]
    assert statuses == [0, 1]
    assert (tmp_path / cells[1] / "run/report.html").is_file()


@pytest.mark.needs("namespaces")
def test_the_gitlab_example_leaves_the_artifacts_that_it_names(tmp_path):
    job = load(ROOT / "docs/examples/gitlab-ci.yml")[".distlab"]
    project = write_files(tmp_path / "project", FILES)
    assert shell(job["script"][-1].removeprefix(".venv/bin/"), project, PYTEST_XDIST_AUTO_NUM_WORKERS="1") == 1
    assert "non-zero-writer" in (project / job["artifacts"]["reports"]["junit"]).read_text()
    assert len(list((project / job["artifacts"]["paths"][0]).glob("*/report.html"))) == 2


def test_the_gitlab_job_whose_engine_is_behind_tls_installs_the_docker_command():
    job = load(ROOT / "docs/examples/gitlab-ci.yml")["in-a-container"]
    # Before trixie, Debian has no such package.
    assert job["image"].endswith("-trixie") and "docker-cli" in job["before_script"][-1].split()
