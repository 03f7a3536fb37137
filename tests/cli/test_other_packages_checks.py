"""The example in docs/examples/team-checks, used as the docs say."""

import json

import pytest
from support.plugins import install_example, write_package

PARSES = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", default=0.1)
parser.add_argument("--seed", default={seed})
parser.add_argument("--local-rank", default=RANK)
parser.parse_args()
barrier()
"""


@pytest.fixture
def team(cli, tmp_path):
    cli.environ["PYTHONPATH"] = install_example(tmp_path / "site")
    return cli


def test_a_check_with_its_own_probe_events_kinds_and_settings(team):
    team.job(PARSES.format(seed="os.getpid()"))
    assert "arguments" not in team("run")
    output = team("run", "--check", "arguments", "--out", "differ", status=1)
    assert "arguments-differ  seed is " in output and "choose it once" in output
    assert "arguments-differ  seed is " in team("check", "differ", status=1)
    assert "accepted: seed is" in team("run", "--check", "arguments", "--accept", "arguments-differ")
    team.job(PARSES.format(seed="os.getpid()"), checks={"arguments": {"ignore": ["seed", "local_rank"]}})
    assert "the ranks agree on 1 arguments" in team("run", "--check", "arguments")
    assert "checks.arguments.ignor: unknown key 'ignor'; did you mean 'ignore'" in team(
        "run", "--set", "checks.arguments.ignor=[]", status=2
    )
    assert "arguments" in json.loads(team("schema"))["$defs"]["Checks"]["properties"]


def test_a_check_that_was_asked_for_and_compared_nothing_is_unknown(team):
    team.job("barrier()")
    assert "arguments: no two ranks used argparse" in team("run", "--check", "arguments", status=3)


def test_a_run_opens_where_its_check_is_not_installed(team):
    team.job(
        PARSES.format(seed="os.getpid()"), checks={"arguments": {"ignore": ["local_rank"]}}, expect=["arguments-differ"]
    )
    team("run", "--out", "run")
    del team.environ["PYTHONPATH"]
    assert "the check arguments is not installed here" in team("check", "run", status=3)
    assert "unknown key 'arguments'" in team("run", status=2)


def test_a_variant_is_an_ordinary_run_folder(team):
    team.job("import distlab, random\nbarrier()\ndistlab.record('fixed', 1)\ndistlab.record('loss', random.random())")
    output = team("run", "--check", "repeatable", "--out", "run", status=1)
    assert "not-repeatable  loss differs" in output and "fixed differs" not in output
    assert "not-repeatable  loss differs" in team("check", "run", status=1)
    assert "repeatable was not checked" in team("check", "run/references/again")
    (team.path / "run/references/again/history.jsonl").unlink()
    assert "the run again, which it compares with, is not there" in team("check", "run", status=3)


def test_a_broken_package_stops_only_the_runs_that_ask_for_it(cli, tmp_path):
    cli.environ["PYTHONPATH"] = write_package(tmp_path / "site", "broken", "mine = nowhere:Mine")
    cli.job("barrier()")
    assert "the check mine (nowhere:Mine) could not be loaded: ModuleNotFoundError" in cli("run")
    assert "No module named 'nowhere'" in cli("run", "--check", "mine", status=2)
