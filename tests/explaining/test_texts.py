"""Every kind of finding has a whole text, and the manual has them all."""

import ast
import re
import shlex
from pathlib import Path

import distlab
import pytest
from distlab import Check, FindingKind, load_scenario
from distlab.report.explaining.catalogue import built_in_checks, built_in_kinds, describe, own_text
from distlab.report.explaining.kind_text import text_about
from distlab.report.explaining.manual import as_markdown
from distlab.report.explaining.other_names import NOTE_KINDS, RELATED_FINDINGS
from distlab.scenario.model.registry import installed_checks
from ruamel.yaml import YAML
from support.plugins import installed

SOURCE = Path(distlab.__file__).parent
each_kind = pytest.mark.parametrize("kind", built_in_kinds())


def test_there_is_one_file_for_each_kind():
    assert {file.stem for file in (SOURCE / "report/explaining/kinds").iterdir()} == set(built_in_kinds())


@each_kind
def test_a_text_has_every_part(kind):
    meaning, *rest = re.split(r"^#### (.*)\n", own_text(kind), flags=re.MULTILINE)
    assert rest[::2] == ["Why it matters", "Example", "If it is intended"]
    assert all(len(part.split()) >= 5 for part in (meaning, *rest[1::2]))
    assert installed_checks().kinds[kind].meaning


@each_kind
def test_an_example_has_two_forms_and_a_command(kind, example):
    broken, fixed = example.files("broken"), example.files("fixed")
    assert broken != fixed
    assert example.command[:2] == ["distlab", "run"]
    for files in (broken, fixed):
        ast.parse(files["train.py"])


@each_kind
def test_the_flag_and_the_scenario_key_accept_the_same(kind, example, tmp_path):
    (block,) = re.findall(r"```yaml\n(.*?)```", text_about(installed_checks().kinds[kind]), re.DOTALL)
    document = {"jobs": {"main": {"command": "python train.py"}}, **YAML(typ="safe").load(block)}
    (by_key,) = load_scenario(document, base=tmp_path).accept
    (by_flag,) = load_scenario(command="python train.py", accept=[example.accept[1]], base=tmp_path).accept
    assert by_flag.kind == kind
    assert by_key.model_copy(update={"reason": None}) == by_flag


def test_the_options_that_the_texts_name_exist():
    import typer.main
    from distlab.cli.app import build_app

    known = {name for each in typer.main.get_command(build_app("run")).commands["run"].params for name in each.opts}
    for kind in built_in_kinds():
        snippets = re.findall(r"`(--\w[^`]*)`|^distlab run(.*?)(?: -- .*)?$", own_text(kind), re.MULTILINE)
        words = {word for each in snippets for word in shlex.split("".join(each))}
        assert {word for word in words if word.startswith("--")} <= known, kind


def test_the_manual_has_each_built_in_kind_once_under_its_check():
    class Theirs(Check):
        name = "theirs"
        kinds = (FindingKind("their-kind"),)

        def judge(self, settings, runs):
            raise NotImplementedError

    with installed(Theirs):
        page = as_markdown()
    prose = re.sub(r"```.*?```", "", page, flags=re.DOTALL)
    assert "their-kind" not in page and not re.search(r"^# ", prose, re.MULTILINE)
    assert re.findall(r"^### (.*)", prose, re.MULTILINE) == built_in_kinds()
    assert len(re.findall(r"^## ", prose, re.MULTILINE)) == len(built_in_checks())
    assert set(re.findall(r"\]\((.*?)\)", prose)) <= {f"#{kind}" for kind in built_in_kinds()}
    assert all(own_text(kind) in page for kind in built_in_kinds())
    assert all(map(describe, built_in_checks()))


def test_the_list_of_notes_is_that_of_the_source():
    source = "".join(file.read_text() for file in SOURCE.rglob("*.py") if "explaining" not in file.parts)
    written = set(re.findall(r'\b(?:Note|Remark)\(\s*kind="([\w-]+)"', source))
    assert written - set(built_in_kinds()) <= set(NOTE_KINDS)
    assert [name for name in NOTE_KINDS if f'"{name}"' not in source] == []
    assert RELATED_FINDINGS.keys() <= set(NOTE_KINDS) and set(RELATED_FINDINGS.values()) <= set(built_in_kinds())
