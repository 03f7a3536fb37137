"""The nodes' Python may be a virtual environment inside the project, or the project itself."""

import sys
import venv

import pytest
from support.jobs import Project

sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    ("runtime", "place", "warm"),
    [
        ("namespaces", ".", True),
        ("docker", ".", False),
        pytest.param("namespaces", ".", False, marks=sweep),
        pytest.param("docker", ".", True, marks=sweep),
        *(
            pytest.param(runtime, place, warm, marks=sweep)
            for runtime in ("docker", "namespaces")
            for place, warm in ((".venv", True), ("venv", False))
        ),
    ],
)
def test_its_libraries_work_and_the_projects_code_is_the_users(shared_lab, tmp_path, monkeypatch, runtime, place, warm):
    project = Project(shared_lab, tmp_path, runtime, warm=warm)
    venv.create(project.path / place, symlinks=True)
    project.write(f"{place}/lib/python3.{sys.version_info[1]}/site-packages/installed.py", "")
    project.write("lib/saving.py", "def save(): open('lib/model.pt', 'w').write('x')")
    project.write(".distlab/runs/old/file", "")
    monkeypatch.setenv("DISTLAB_PYTHON", str(project.path / place / "bin/python"))
    body = "import installed, lib.saving; barrier(); lib.saving.save(); tell(old=os.path.exists('.distlab'))"
    run = project.job(body, rank_zero_only="lib/*.pt")
    assert run.only("non-zero-writer", [1]).source == "lib/saving.py:1"
    assert (run.facts(0), run.result.notes, run.result.warm) == ({"old": False}, [], warm)
