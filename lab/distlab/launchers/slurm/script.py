"""Finds the batch script in a job's command, and reads its `#SBATCH` lines."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distlab.base.caller import expand_home
from distlab.base.errors import ScenarioError
from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag, parse_flags
from distlab.scenario.loading.text import tidy
from distlab.scenario.model.problems import brief

MAX_SCRIPT_BYTES = 4 << 20
_SHELLS = ("bash", "sh", "zsh")
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"})


@dataclass(frozen=True)
class BatchScript:
    path: Path
    text: str
    """With plain line ends and no byte-order mark, and otherwise as it was saved."""
    flags: Flags
    arguments: list[str]

    @property
    def interpreter(self) -> list[str]:
        first = self.text.partition("\n")[0]
        words = tidy(first)[2:].split() if first.startswith("#!") else []
        # A login shell would reset PATH, and lose the job's Python and srun.
        words = [re.sub(r"^(-[a-z]*)l([a-z]*)$", r"\1\2", word) for word in words if word not in ("-l", "--login")]
        return words or ["bash"]


def read_script(argv: list[str], project: Path, options: dict[str, Any], home: str) -> BatchScript:
    """As with sbatch, flags in the command win over the script's. The job's `options` win over both."""
    given: Flags = {}
    program = os.path.basename(argv[0])
    with _explained("the command"):
        if program == "sbatch":
            given, argv = parse_flags("sbatch", argv[1:])
        elif program in _SHELLS:
            argv = argv[1:]
    if not argv:
        raise ScenarioError("the command names no batch script; give one, as in `sbatch job.sbatch`")
    with _explained("the job's options"):
        for name, value in options.items():
            if value is not False and value is not None:
                word = f"{'-' if len(name.lstrip('-')) == 1 else '--'}{name.lstrip('-')}"
                given |= parse_flags("sbatch", [word if value is True else f"{word}={value}"])[0]
    path = project / expand_home(argv[0], home)
    text = _read(path, argv[0])
    return BatchScript(path, text, _directives(text, argv[0]) | given, argv[1:])


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except BadFlag as error:
        raise ScenarioError(f"{place}: {error}") from None
    except UnsupportedFlag as error:
        raise ScenarioError(f"{place}: the lab's Slurm does not support {error}") from None


def _read(path: Path, shown: str) -> str:
    if not os.path.isfile(path):
        hint = "the sbatch launcher's command is a batch script and its arguments"
        raise ScenarioError(f"{brief(shown)} is not a file in {path.parent}; {hint}")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise ScenarioError(f"{shown}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_SCRIPT_BYTES:
        raise ScenarioError(f"{shown}: larger than the limit of {MAX_SCRIPT_BYTES >> 20} MiB for a batch script")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        text = data.decode("utf-8-sig", errors="surrogateescape")
    if "\0" in text or not text.strip():
        raise ScenarioError(f"{shown}: a batch script is text, and this is {'not' if text.strip() else 'empty'}")
    text = re.sub("\r+\n" if "\n" in text else "\r", "\n", text.removesuffix("\x1a"))
    return text.lstrip() if text.lstrip().startswith("#!") else text


def _directives(text: str, shown: str) -> Flags:
    """Slurm reads them up to the first command."""
    flags: Flags = {}
    for number, line in enumerate(map(tidy, text.split("\n")), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if re.match(r"#SBATCH\b", line):
            with _explained(f"{shown}:{number}"):
                found, rest = parse_flags("sbatch", _words(line.removeprefix("#SBATCH")))
                if rest[:1] in (["hetjob"], ["packjob"]):
                    raise UnsupportedFlag("heterogeneous jobs (`#SBATCH hetjob`)")
                if rest:
                    raise BadFlag(
                        f"{brief(rest[0])} is not a flag; quote a value with spaces, and start a comment with #"
                    )
            flags |= found
    return flags


def _words(directive: str) -> list[str]:
    # Word processors and web pages turn -- into a dash.
    directive = re.sub(r"(?<=\s)[\u2013\u2014]-?(?=(\w\w)?)", lambda dash: "--" if dash[1] else "-", directive)
    try:
        return shlex.split(directive.translate(_TYPOGRAPHY), comments=True)
    except ValueError:
        raise BadFlag("a quote is never closed, or the line ends in a backslash") from None
