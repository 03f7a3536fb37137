"""Follows docs/tutorial.md: saves its files, makes its changes, runs its commands and compares their output."""

import re
import shlex
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def change(file, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != mark) for mark in "+-")
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def follow(cli, session):
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M):
        program, *words = shlex.split(command)
        assert program == "distlab"
        output = cli(*words, status=1 if re.search(r"^FAIL ", shown, re.M) else 0)
        lines = [re.escape(line).replace(re.escape("..."), ".*") for line in shown.splitlines() if line != "..."]
        assert re.search(r"(?s:.*?)".join(f"^{line}$" for line in lines), output, re.M), output


@pytest.mark.needs("namespaces")
def test_the_tutorial_does_what_it_says(cli):
    # As for a new user, `auto` chooses.
    del cli.environ["DISTLAB_RUNTIME"]
    text = TUTORIAL.read_text()
    blocks = re.findall(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", text, re.DOTALL)
    assert 2 * len(blocks) == text.count("```")
    for name, language, block in blocks:
        if language == "console":
            follow(cli, block)
        elif language == "diff":
            change(cli.path / name, block)
        else:
            (cli.path / name).write_text(block)
    assert sorted(path.name for path in cli.path.iterdir()) == [".distlab", "junit.xml", "scenario.yaml", "train.py"]
