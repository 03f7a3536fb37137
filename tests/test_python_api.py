"""The Python API, used as docs/reference/python.md says."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distlab
import pytest
from distlab import Lab, ScenarioError, load_scenario, open_run
from support.plugins import EXAMPLE
from support.sessions import plain_job, write_files

DOCS = Path(__file__).parents[1] / "docs"
MANUAL = (DOCS / "reference/python.md").read_text()
JOB = {"command": "python job.py", "launcher": "env"}


def test_every_name_is_there_and_in_the_manual():
    assert {"Check", "Finding", "Lab", "load_scenario", "open_run", "record"} <= set(distlab.__all__)
    for name in distlab.__all__:
        assert getattr(distlab, name) and re.search(rf"`(distlab\.)?{name}\b", MANUAL), name
    assert not hasattr(distlab, "Runner")


def test_importing_it_loads_nothing_else():
    program = "import sys; old = set(sys.modules); import distlab; print(*set(sys.modules) - old - {'__future__'})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["distlab"]


def test_the_manual_quotes_the_example_as_it_is():
    source = "".join(file.read_text() for file in EXAMPLE.glob("*.*"))
    quotes = re.findall(r"```(?:python|toml)\n(.*?)```", (DOCS / "how-to/write-a-check.md").read_text(), re.DOTALL)
    assert quotes and all(part.strip() in source for quote in quotes for part in quote.split("...\n"))


@pytest.mark.needs("namespaces")
def test_the_manuals_program_runs(tmp_path):
    files = plain_job("barrier()\nLOCAL_RANK or write('out/model.pt')")
    write_files(tmp_path, {"peers.py": files["./peers.py"], "train.py": files["./job.py"]})
    program, printed = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", MANUAL, re.DOTALL).groups()
    env = os.environ | {"DISTLAB_RUNTIME": "namespaces"}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env, text=True) == printed


@pytest.mark.needs("namespaces")
def test_labs_in_one_process_each_have_their_own_variables_and_folder(tmp_path):
    def run_as(name):
        folder = write_files(tmp_path / name, plain_job("barrier()\nassert os.getcwd().endswith(os.environ['WHO'])"))
        with Lab(environment=os.environ | {"WHO": name, "DISTLAB_RUNTIME": "namespaces"}, folder=folder) as lab:
            return lab.run(**JOB, pass_env=["WHO"])

    with ThreadPoolExecutor() as pool:
        for name, result in zip("ab", pool.map(run_as, "ab"), strict=True):
            assert (result.verdict, result.runtime) == ("pass", "namespaces"), result
            assert Path(result.folder).is_relative_to(tmp_path / name / ".distlab")


@pytest.mark.needs("namespaces")
def test_a_matrix_opens_with_its_cells(tmp_path):
    write_files(tmp_path, plain_job("barrier()"))
    with Lab(folder=tmp_path) as lab:
        result = lab.run({"jobs": {"main": JOB}, "matrix": {"cluster.nodes": [2, 3]}}, runtime="namespaces", out="run")
    run = open_run(tmp_path / "run/result.json")
    assert run.result == result and run.judge().verdict == "pass"
    assert {name: len(cell.history.rank_nodes("main")) for name, cell in run.cells.items()} == {
        "nodes-2": 2,
        "nodes-3": 3,
    }


def test_a_run_of_the_first_release_opens():
    run = open_run(Path(__file__).parent / "formats/1/run")
    assert [cell.judge().verdict for cell in run.cells.values()] == [cell.verdict for cell in run.result.cells]


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda: load_scenario(command="x", nodes=0), "nodes: cluster.nodes"),
        (lambda: load_scenario(command="x", node=2), "did you mean 'nodes'"),
        (lambda: load_scenario(), "nothing to run"),
        (lambda: open_run("absent"), "absent: no such run folder"),
        (lambda: open_run("."), "is not a run folder"),
        (lambda: Lab(folder="absent"), "is not a folder"),
        (lambda: Lab().run(command="x", repeat=0), "repeat: expected a whole number above 0"),
        (lambda: Lab().run(command="x", runtime="podman"), "unknown runtime"),
    ],
)
def test_bad_input_is_named_and_starts_nothing(tmp_path, monkeypatch, call, told):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ScenarioError, match=told):
        call()
    assert list(tmp_path.iterdir()) == []
