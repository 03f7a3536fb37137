"""The reference pages say what the code does."""

import ast
import re
from functools import cache
from pathlib import Path

import distlab
import pytest
from distlab.history.result import Finding
from distlab.protocol.events import Event
from distlab.report.explaining.other_names import NOTE_KINDS
from distlab.scenario.loading.schema import json_schema
from distlab.scenario.model.conditions import CONDITIONS
from distlab.scenario.model.faults import FAULT_KINDS
from distlab.scenario.model.registry import LAUNCHERS, installed_checks
from support.manual import DOCS

from manual.generated import EVENT_MODULES, application, regenerated

SOURCE = Path(distlab.__file__).parent


def page(name):
    return (DOCS / f"{name}.md").read_text("utf-8")


def first_column(text):
    """The names in backticks that begin the rows of its tables."""
    return {name for cell in re.findall(r"^\| (.*?) \|", text, re.M) for name in re.findall(r"`([\w-]+)", cell)}


def section(name, heading):
    return page(name).split(f"\n## {heading}\n")[1].split("\n## ")[0]


@cache
def sources():
    return [file.read_text("utf-8") for file in SOURCE.rglob("*.py")]


def test_the_generated_parts_are_up_to_date():
    texts = {file: file.read_text("utf-8") for file in DOCS.rglob("*.md")}
    assert [file.name for file, text in texts.items() if regenerated(text) != text] == [], "run `make reference`"


def test_a_generated_part_that_is_stale_is_noticed():
    current = page("reference/commands")
    stale = current.replace("| `--nodes N` |", "| `--hosts N` |")
    assert stale != current
    assert regenerated(stale) == current


def test_every_command_has_its_section():
    sections = re.findall(r"^## (\w+)\n\n<!-- generated: command \1 -->", page("reference/commands"), re.M)
    assert sorted(sections) == sorted(application().commands)


def test_the_events_of_every_check_are_on_the_page():
    modules = {module.__name__ for group in EVENT_MODULES.values() for module in group}
    declared = {kind for check in installed_checks().by_name.values() for kind in check.events}
    assert declared and all(issubclass(kind, Event) for kind in declared)
    assert {kind.__module__ for kind in declared if kind.__module__.startswith("distlab.")} <= modules


@pytest.mark.parametrize(
    ("heading", "definition"), [("Top level", None), ("cluster", "Cluster"), ("jobs", "Job"), ("checks", "Checks")]
)
def test_the_tables_of_scenario_keys_are_the_schemas(heading, definition):
    schema = json_schema()["$defs"][definition] if definition else json_schema()
    assert first_column(section("reference/scenarios", heading)) == set(schema["properties"])


@pytest.mark.parametrize(
    ("definition", "name"),
    [
        ("Audit", "how-to/audit"),
        ("Preempt", "reference/faults"),
        ("Trigger", "reference/triggers"),
        ("Source", "reference/checks/metrics"),
        ("MetricCheck", "reference/checks/metrics"),
        ("EvaluationSettings", "reference/checks/evaluation"),
        ("ResumeSettings", "reference/checks/resume"),
    ],
)
def test_every_nested_key_is_on_its_page(definition, name):
    keys = json_schema()["$defs"][definition]["properties"]
    assert [key for key in keys if not re.search(rf"[`{{.]{key}[`:]", page(name))] == []


@pytest.mark.parametrize(("name", "kinds"), [("conditions", CONDITIONS), ("faults", FAULT_KINDS)])
def test_every_condition_and_fault_is_in_its_table(name, kinds):
    assert first_column(page(f"reference/{name}").split("\n## ")[0]) == set(kinds)


def test_every_launcher_is_in_the_table():
    assert first_column(section("how-to/launchers", "Launchers")) == set(LAUNCHERS)


def test_every_field_of_a_finding_is_described():
    assert set(Finding.model_fields) <= first_column(section("reference/output", "result.json"))


def test_the_table_of_notes_has_the_kinds_that_the_code_gives():
    given = {
        keyword.value.value
        for source in sources()
        if "Note(" in source or "Remark(" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Note", "Remark")
        for keyword in node.keywords
        if keyword.arg == "kind" and isinstance(keyword.value, ast.Constant)
    }
    # These reach their note through a variable.
    indirect = {"gpus", "network-policy", "random-state", "resume-position", "unforwarded-variable"}
    assert all(any(f'"{kind}"' in source for source in sources()) for kind in indirect)
    assert first_column(section("reference/verdicts", "Notes")) == given | indirect
    assert given | indirect <= {*NOTE_KINDS, *installed_checks().kinds}, "`distlab explain` must know each"


def test_the_variables_that_the_manual_names_are_in_the_code():
    def names(texts):
        return {name for text in texts for name in re.findall(r"DISTLAB_[A-Z_]+", text)}

    assert names(file.read_text("utf-8") for file in DOCS.rglob("*.md")) <= names(sources())
