"""A warm start hides no bug and makes none: each entry of the gallery, cold and in interpreters that were kept."""

import json
import os
import subprocess
import sys

import pytest
from support.gallery import GALLERY, ROWS, load_row
from support.needs import require

pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def distlab(tmp_path_factory):
    """All rows share one kept process, so what one job leaves in it would show in the next."""
    require("namespaces")
    folder = tmp_path_factory.mktemp("kept")
    variables = os.environ | {"DISTLAB_STATE_DIR": str(folder), "DISTLAB_RUNTIME": "namespaces"}

    def distlab(*words):
        command = [sys.executable, "-m", "distlab", *map(str, words)]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True).stdout

    yield distlab
    distlab("clean", "--runtime=namespaces")


@pytest.mark.parametrize("form", ["broken", "fixed"])
@pytest.mark.parametrize("row", ROWS)
def test_kept_warm_gives_the_findings_of_a_cold_start(row, form, distlab, tmp_path):
    scenario = load_row(row, form)
    # Left to itself, a warm job gets another launcher.
    launchers = [f"--set=jobs.{name}.launcher={job.launcher}" for name, job in scenario.jobs.items()]
    warm = ["--keep-warm=10m", *([] if scenario.warm else ["--warm"])]
    found = {}
    # The first warm run teaches the imports that the second starts with.
    for name, options in {"cold": ["--cold"], "first": warm, "kept": warm}.items():
        words = [GALLERY / row / f"{form}.scenario.yaml", "--seed=1", "--out", tmp_path / name, *launchers, *options]
        output = distlab("run", *words)
        result = json.loads((tmp_path / name / "result.json").read_text())
        assert result["verdict"] == "pass" and ("kept warm  by" in output) == (name != "cold"), output
        found[name] = {(each["kind"], each["source"]) for check in result["checks"] for each in check["findings"]}
    assert found["cold"] == found["first"] == found["kept"]
    assert bool(found["cold"]) == (form == "broken")
