"""Runs the commands of the tutorial, the first audit and the README as they are printed, and compares their output."""

import shutil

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
