import re
from pathlib import Path

import pytest
from distlab.base.errors import ScenarioError
from distlab.scenario.loading.bundled import bundled_scenarios
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.schema import json_schema
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

JOB = "jobs: {a: {command: x}}\n"
MANUAL = Path(__file__).parents[2] / "docs/reference/scenarios.md"
GOOD = [
    "jobs: {a: {command: [x, 1], env: {A: 1, B: null}, until: done, independent: yes, nodes: node0}}",
    JOB + "cluster: {shared: a, conditions: [no-dns, nat: node1, firewall: [1, 2-3], late-node: {seconds: 1m}]}",
    JOB + "checks: {rank_zero_only: [a, {path: b, job: a}]}\naccept: [hang]\nexpect: timeout\ntimeout: 1h30m",
    JOB + "faults: [disk-full, {restart: , for: 5s}]\nchecks:\nwarm: torch",
    JOB + "checks: {metrics: [{published: {json: a}, equals: {mean: {recorded: a}, tolerance: 1}, over: steps}]}",
    *re.findall(r"```yaml\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL),
]
BAD = [
    "cluster: {nodes: 2}",
    "jobs: {a: {comand: x}}",
    JOB + "timeout: soon",
    JOB + "expect: [hung]",
    JOB + "cluster: {conditions: [port-theif]}",
    JOB + "cluster: {conditions: [slow-disk: {secnds: 1}]}",
    JOB + "faults: [kil: {rank: 0}]",
]


@pytest.fixture(scope="module")
def validate():
    schema = json_schema()
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    return lambda text: [error.message for error in validator.iter_errors(YAML(typ="safe").load(text))]


@pytest.mark.parametrize("text", GOOD, ids=range(len(GOOD)))
def test_the_schema_allows_what_the_loader_reads_and_writes(tmp_path, validate, text):
    (tmp_path / "scenario.yaml").write_text(text)
    assert validate(text) == validate(dump_scenario(load_scenario(tmp_path))) == []


@pytest.mark.parametrize("text", BAD)
def test_the_schema_refuses_typing_errors_as_the_loader_does(tmp_path, validate, text):
    (tmp_path / "scenario.yaml").write_text(text)
    assert validate(text)
    with pytest.raises(ScenarioError):
        load_scenario(tmp_path)


def test_every_bundled_scenario_loads_and_fits_the_schema(validate):
    for name, file in bundled_scenarios().items():
        assert load_scenario(file).jobs
        assert validate(file.read_text("utf-8")) == [], name


def test_the_main_keys_are_described_in_the_schema_and_the_manual():
    schema, manual = json_schema(), MANUAL.read_text("utf-8")
    for part in (schema, *(schema["$defs"][name] for name in ("Cluster", "Job", "Checks"))):
        for key, field in part["properties"].items():
            assert field["description"]
            assert f"`{key}`" in manual
