"""What docs/design promises about the code beyond the import contract, which `make lint` holds."""

import ast
import re
import typing
from pathlib import Path

import distlab
import pytest
from distlab.history.result import FAILURE_KINDS
from distlab.protocol.codes import ReasonCode
from distlab.scenario.loading.schema import json_schema
from distlab.scenario.model import registry
from support.plugins import installed

SOURCE = Path(distlab.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"


def test_only_launchers_compare_a_launchers_name():
    for file in (each for each in SOURCE.rglob("*.py") if "launchers" not in each.parts):
        for node in (each for each in ast.walk(ast.parse(file.read_text())) if isinstance(each, ast.Compare)):
            names = {
                each.value for each in ast.walk(node) if isinstance(each, ast.Constant)
            } & registry.LAUNCHERS.keys()
            assert not (names and "launcher" in ast.unparse(node)), f"{file}:{node.lineno}"


def test_every_kind_and_reason_is_in_the_manual():
    findings, verdicts = ((DOCS / f"reference/{page}.md").read_text() for page in ("findings", "verdicts"))
    kinds = registry.installed_checks().kinds
    assert set(FAILURE_KINDS) <= kinds.keys()
    assert [name for name in kinds if f"\n### {name}\n" not in findings] == []
    reasons = re.findall(r"^\| `(.*?)` \|", verdicts.partition("## Notes")[0], re.M)
    assert sorted(reasons) == sorted(typing.get_args(ReasonCode))


def add_example(file_name, tmp_path, monkeypatch):
    """Saves a file that the manual shows, and returns the registry line that goes with it."""
    manual = (DOCS / "design/extending.md").read_text()
    pattern = rf"`(\w+)/{file_name}.py`:\n\n```python\n(.*?)```.*?```text\n(.*?)```"
    package, source, line = re.search(pattern, manual, re.DOTALL).groups()
    (tmp_path / f"{file_name}.py").write_text(source)
    module = __import__(f"distlab.{package}", fromlist=["_"])
    monkeypatch.setattr(module, "__path__", [*module.__path__, str(tmp_path)])
    return line


def test_a_new_check_is_one_file_and_one_line(project, tmp_path, monkeypatch):
    line = add_example("forks", tmp_path, monkeypatch)
    monkeypatch.setattr(registry, "CHECKS", (*registry.CHECKS, *ast.literal_eval(f"[{line}]")))
    registry.installed_checks.cache_clear()
    with installed():
        body = "barrier()\nif RANK == 1 and not os.fork(): os._exit(0)\nbarrier()"
        assert project.job(body, check=["forks"]).only("forked", [1]).source == project.line_of("fork")
        assert project.job("barrier()", check=["forks"]).assert_clean().result.check("forks").summary
        assert "forks" in json_schema()["$defs"]["Checks"]["properties"]


def test_a_new_launcher_is_one_file_and_one_line(project, tmp_path, monkeypatch):
    ((name, reference),) = ast.literal_eval(f"{{{add_example('pmi', tmp_path, monkeypatch)}}}").items()
    monkeypatch.setitem(registry.LAUNCHERS, name, reference)
    project.write("job.py", "import os\nopen('model.pt', 'w').write(os.environ['PMI_RANK'])")
    run = project.run(command="python job.py", launcher=name, independent=True, rank_zero_only=["model.pt"])
    run.only("non-zero-writer", [1])
    assert name in json_schema()["$defs"]["Job"]["properties"]["launcher"]["anyOf"][0]["enum"]


@pytest.mark.needs()
@pytest.mark.parametrize(("options", "status"), [([], 0), (["--leave-nothing-out"], 1)])
def test_a_test_that_is_left_out_is_listed_and_fails_ci(pytester, monkeypatch, options, status):
    pytester.makepyfile("import pytest\n@pytest.mark.needs('debuggers')\ndef test_it(): pass")
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    session = pytester.runpytest_subprocess("-p", "support.tiers", "-n", "1", *options)
    session.stdout.fnmatch_lines(["*1 left out, for want of gdb and strace*", "*::test_it"])
    assert session.ret == status


def test_collecting_the_tests_needs_none_of_the_workloads_libraries():
    """`make test-fast` does not install them."""
    heavy = "numpy|safetensors|torch|ray|aim|hivemind|lightning|transformers|tensorboard|wandb"
    for file in (each for each in Path(__file__).parent.rglob("test_*.py") if "programs" not in each.parts):
        for statement in map(ast.unparse, ast.parse(file.read_text()).body):
            assert not re.match(rf"(import|from) ({heavy})\b", statement), file
