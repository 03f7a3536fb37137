"""What a release stored opens whole in every later one. Never edit `tests/formats`: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
from distlab.history.folder import RunFolder
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides

FORMATS = sorted(Path(__file__).parents[1].glob("formats/*"))
each_format = pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)
FREE_TO_CHANGE = {"message", "evidence", "fix", "summary", "reason", "folder"}


def assert_holds(now, then, place="result"):
    """Fields may be added and messages reworded."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key in then.keys() - FREE_TO_CHANGE:
            assert_holds(now[key], then[key], f"{place}.{key}")
    elif isinstance(then, list):
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}.{index}")
    else:
        assert now == then, place


@each_format
def test_a_stored_run_is_judged_as_it_was(cli, stored):
    run = shutil.copytree(stored / "run", cli.path / "run")
    for folder in (run, *run.glob("cells/*")):
        assert_holds(json.loads(cli("check", folder, "--json", status=1)), cli.result(folder))
    assert "rank 2 (node1, local rank 0) wrote out/model.pt at train.py:17" in cli("check", run, status=1)


@each_format
def test_no_stored_event_is_dropped(stored):
    histories = list(stored.glob("run/cells/*/history.jsonl"))
    assert histories
    for file in histories:
        assert len(RunFolder(file.parent).read_history().events) == len(file.read_text().splitlines())


@each_format
def test_a_stored_scenario_means_what_it_did(stored):
    written = load_scenario(stored / "project")
    resolved = load_scenario(stored / "run/scenario.yaml", Overrides.from_options(project=written.project))
    for key in ("jobs", "faults", "matrix", "timeout"):
        assert getattr(written, key) == getattr(resolved, key)
    # It was off by default then, and a stored run says so.
    assert resolved.checks == {**written.checks, "replicas": False}
    assert written.cluster.conditions == resolved.cluster.conditions
