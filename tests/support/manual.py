"""Follows a page of the manual as a reader would: saves its files, makes its changes and runs its commands."""

import re
import shlex
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
DOCS = CHECKOUT / "docs"
FIRST_AUDIT = DOCS / "examples/first-audit"


def blocks_of(page):
    """Each fenced block as (the file named just before it, its language, its text)."""
    text = page.read_text("utf-8")
    blocks = re.findall(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", text, re.DOTALL)
    assert 2 * len(blocks) == text.count("```")
    return blocks


def commands_in(session):
    """Each command of a `console` block, with the output that is shown for it."""
    return re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M)


def readme_commands():
    """Those that the README shows without their output: in `sh` blocks, and within its sentences."""
    readme = CHECKOUT / "README.md"
    lines = [line for _, language, block in blocks_of(readme) if language == "sh" for line in block.splitlines()]
    return lines + re.findall(r"`((?:make|pip|python) [^`]*)`", readme.read_text("utf-8"))


def readme_command(start):
    (command,) = [each for each in readme_commands() if each.startswith(start)]
    return command


def change(file, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != mark) for mark in "+-")
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def assert_shows(output, shown):
    """The lines that are shown are in the output, in that order. `...` stands for any text."""
    lines = [re.escape(line).replace(re.escape("..."), ".*") for line in shown.splitlines() if line != "..."]
    assert re.search(r"(?s:.*?)".join(f"^{line}$" for line in lines), output, re.M), output


def follow(cli, page):
    """Returns each command with what it printed."""
    transcript = []
    for name, language, block in blocks_of(page):
        if language == "console":
            transcript += [(command, _run(cli, command, shown)) for command, shown in commands_in(block)]
        elif language == "diff":
            change(cli.path / name, block)
        else:
            (cli.path / name).write_text(block)
    return transcript


def _run(cli, command, shown):
    program, *words = shlex.split(command)
    if program == "cd":
        (folder,) = words
        cli.path /= folder
        assert cli.path.is_dir()
        return ""
    assert program == "distlab"
    output = cli(*words, status=1 if re.search(r"^FAIL ", shown, re.M) else 0)
    assert_shows(output, shown)
    return output
