"""Runs the commands of the tutorial, the first audit and the README as they are printed, and compares their output."""

import shlex
import shutil
import subprocess

import pytest
from support.manual import CHECKOUT, DOCS, FIRST_AUDIT, assert_shows, blocks_of, commands_in, follow

README = blocks_of(CHECKOUT / "README.md")


@pytest.mark.needs("namespaces")
def test_the_tutorial_does_what_it_says(cli):
    # As for a new user, `auto` chooses.
    del cli.environ["DISTLAB_RUNTIME"]
    follow(cli, DOCS / "start/tutorial.md")
    assert sorted(path.name for path in cli.path.iterdir()) == [".distlab", "junit.xml", "scenario.yaml", "train.py"]


@pytest.mark.needs("namespaces", "torch")
def test_the_first_audit_and_the_readme_do_what_they_say(cli):
    """The README's commands are the page's first ones, so one audit serves both."""
    del cli.environ["DISTLAB_RUNTIME"]
    shutil.copytree(FIRST_AUDIT, cli.path / FIRST_AUDIT.relative_to(CHECKOUT), ignore=shutil.ignore_patterns(".*"))
    transcript = follow(cli, DOCS / "start/first-audit.md")

    printed = [each for _, language, block in README if language == "console" for each in commands_in(block)]
    assert printed
    for (command, shown), (followed, output) in zip(printed, transcript[: len(printed)], strict=True):
        assert command == followed
        assert_shows(output, shown)


@pytest.mark.needs()
def test_the_readmes_other_commands_are_those_that_ci_runs():
    """Running them here would start the suite inside itself. tests/test_installation.py runs the `pip install`."""
    assert {language for _, language, _ in README} == {"sh", "console"}
    lines = [line for _, language, block in README if language == "sh" for line in block.splitlines()]
    commands = [shlex.join(shlex.split(line, comments=True)) for line in lines]
    assert sorted(commands) == ["make scenario-ddp", "make test", "pip install path/to/distlab"]

    for target, script, pytest_arguments in [
        ("scenario-ddp", ".github/workflows/ci.yml", "scenarios/ddp/scenario.yaml"),
        ("test", ".ci/run", "-n "),
    ]:
        assert f"make {target} " in (CHECKOUT / script).read_text()
        plan = subprocess.check_output(["make", "--dry-run", target], cwd=CHECKOUT, text=True)
        assert f"python -m pytest {pytest_arguments}" in plan
