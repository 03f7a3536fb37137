"""Finds the batch script in a job's command, and reads its `#SBATCH` lines."""

from __future__ import annotations

import codecs
import os
import re
import shlex
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distlab.base.caller import expand_home
from distlab.base.errors import ScenarioError
from distlab.launchers.commands.prefix import split_prefix
from distlab.launchers.commands.scripts import SHELLS
from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag, parse_flags
from distlab.probe.slurm.frames import MAX_SCRIPT_BYTES
from distlab.scenario.model.problems import brief

# What a lone `srun` asks of Slurm for its allocation. Its step then has them from the job's variables.
_OF_THE_ALLOCATION = (
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu", "exclusive"),
    *("gres", "gpus", "gpus-per-node", "gpus-per-task", "tres-per-task", "nodelist", "exclude", "job-name", "time"),
    *("partition", "signal", "dependency"),
)
_TYPOGRAPHY = re.compile("[\u2013\u2014\u2018\u2019\u201c\u201d\u00a0]")


@dataclass(frozen=True)
class BatchScript:
    path: Path
    text: str
    flags: Flags
    arguments: list[str]
    given: Flags
    """Those of its flags that come from the command, and not from its own lines."""
    variables: dict[str, str] = field(default_factory=dict)
    """Those that the command sets in front of it."""

    @property
    def interpreter(self) -> list[str]:
        words = self.text.partition("\n")[0][2:].split()
        # A login shell would reset PATH, and lose the job's Python and srun.
        words = [re.sub(r"^(-[a-z]*)l([a-z]*)$", r"\1\2", word) for word in words if word not in ("-l", "--login")]
        return words or ["bash"]


def read_script(argv: list[str], project: Path, options: dict[str, Any], home: str) -> BatchScript:
    """As with sbatch, flags in the command win over the script's. The job's `options` win over both."""
    variables, argv = split_prefix(argv)
    return replace(_script_in(argv, project, options, home), variables=variables)


def _script_in(argv: list[str], project: Path, options: dict[str, Any], home: str) -> BatchScript:
    given: Flags = {}
    program = os.path.basename(argv[0])
    with _explained("the command"):
        if program == "sbatch":
            given, argv = parse_flags("sbatch", argv[1:])
        elif program == "srun":
            given, argv = _as_a_batch_job(*parse_flags("srun", argv[1:])), []
        elif program in SHELLS:
            argv = argv[1:]
    if not argv and "wrap" not in given:
        raise ScenarioError("the command names no batch script; give one, as in `sbatch job.sbatch`")
    with _explained("the job's options"):
        for name, value in options.items():
            if value is not False and value is not None:
                word = f"{'-' if len(name.lstrip('-')) == 1 else '--'}{name.lstrip('-')}"
                given |= parse_flags("sbatch", [word if value is True else f"{word}={value}"])[0]
    if "wrap" in given:
        with _explained("the command"):
            return wrapped_script(given, argv)
    path = project / expand_home(argv[0], home)
    with _explained(""):
        return parse_script(path, _read(path, argv[0]), argv[0], given, argv[1:])


def _as_a_batch_job(flags: Flags, command: list[str]) -> Flags:
    """`srun` outside a job gets an allocation, and runs one step in it."""
    if not command:
        raise BadFlag("srun is given nothing to run")
    own = [
        f"--{name}={each}" if each else f"--{name}" for name, each in flags.items() if name not in _OF_THE_ALLOCATION
    ]
    allocation = {name: each for name, each in flags.items() if name in _OF_THE_ALLOCATION}
    return allocation | {"wrap": shlex.join(["srun", *own, *command])}


def wrapped_script(given: Flags, arguments: list[str]) -> BatchScript:
    if arguments:
        raise BadFlag("Script arguments not permitted with --wrap option")
    return BatchScript(Path("wrap"), f"#!/bin/sh\n{given['wrap']}\n", given, [], given)


def parse_script(path: Path, data: bytes, shown: str, given: Flags, arguments: list[str]) -> BatchScript:
    """Raises BadFlag for a script that sbatch refuses."""
    if len(data) > MAX_SCRIPT_BYTES:
        raise BadFlag(f"{shown}: larger than the limit of {MAX_SCRIPT_BYTES >> 20} MiB for a batch script")
    if flaw := _flaw(data):
        raise BadFlag(f"{shown}: sbatch refuses a script that {flaw}")
    text = data.decode(errors="surrogateescape")
    return BatchScript(path, text, _directives(text, shown) | given, arguments, given)


def _flaw(data: bytes) -> str | None:
    if not data.strip():
        return "is empty"
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "starts with a byte-order mark; save it as plain UTF-8"
    if b"\0" in data:
        return "is not text"
    if not data.startswith(b"#!"):
        return "does not start with #!; make #!/bin/bash its first line"
    if b"\r" in data and b"\n" not in data:
        return "has no line ends but \\r; convert it with mac2unix"
    return "has DOS line ends (\\r\\n); convert it with dos2unix" if b"\r\n" in data else None


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except BadFlag as error:
        raise ScenarioError(f"{place}: {error}".removeprefix(": ")) from None
    except UnsupportedFlag as error:
        raise ScenarioError(f"{place or error.place}: the lab's Slurm does not support {error}") from None


def _read(path: Path, shown: str) -> bytes:
    if not os.path.isfile(path):
        hint = "the sbatch launcher's command is a batch script and its arguments"
        raise ScenarioError(f"{brief(shown)} is not a file in {path.parent}; {hint}")
    try:
        with path.open("rb") as file:
            return file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise ScenarioError(f"{shown}: cannot be read: {error.strerror}") from None


def _directives(text: str, shown: str) -> Flags:
    """Slurm reads them up to the first command."""
    flags: Flags = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        try:
            flags |= _directive(line.removeprefix("#SBATCH")) if re.match(r"#SBATCH\b", line) else {}
        except BadFlag as error:
            raise BadFlag(f"{shown}:{number}: {error}") from None
        except UnsupportedFlag as error:
            error.place = f"{shown}:{number}"
            raise
    return flags


def _directive(text: str) -> Flags:
    try:
        words = shlex.split(text, comments=True)
    except ValueError:
        raise BadFlag("a quote is never closed, or the line ends in a backslash") from None
    flags, rest = parse_flags("sbatch", words)
    if rest[:1] in (["hetjob"], ["packjob"]):
        raise UnsupportedFlag("heterogeneous jobs (`#SBATCH hetjob`)")
    # Word processors and web pages turn -- into a dash.
    if odd := _TYPOGRAPHY.search("".join(rest)):
        raise BadFlag(f"sbatch takes the {unicodedata.name(odd[0]).lower()} here for a letter; type it again in ASCII")
    if rest:
        raise BadFlag(f"{brief(rest[0])} is not a flag; quote a value with spaces, and start a comment with #")
    return flags
