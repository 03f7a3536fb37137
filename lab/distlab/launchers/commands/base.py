"""A launcher's command line, taken apart into its options and what the ranks run."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from distlab.launchers.commands.files import NamedFiles
from distlab.launchers.commands.host_files import Slots
from distlab.scenario.model.declarations import option_name

_IS_A_PROGRAM = re.compile(r"(.*/)?(python[\d.]*|bash|sh|env)|.*\.py")
_IS_PYTHONS_SWITCH = re.compile(r"-[uBOs]+")


class Option(NamedTuple):
    name: str
    value: str | None
    words: list[str]


@dataclass
class AskedShape:
    """What a command says of its shape. It may leave any part open."""

    nodes: int | None = None
    ranks_per_node: int | None = None
    ranks: int | None = None
    hosts: Slots = field(default_factory=dict)

    @property
    def slots(self) -> list[int | None]:
        return list(self.hosts.values())


class LaunchCommand:
    names: ClassVar[tuple[str, ...]]
    """The ways in which it starts, with the program's folder and the version of `python` left out."""
    launchers: ClassVar[tuple[str, ...]]
    """Those that take it apart and fill in the cluster's shape. The first is the one that it gets."""
    switches: ClassVar[Collection[str]] = ()
    pairs: ClassVar[Collection[str]] = ()
    """Its options with no value, and with two. Any other takes the next word, unless that is clearly the program."""

    def __init__(self, program: list[str], words: list[str], variables: Mapping[str, str] | None = None) -> None:
        """`variables` are those that were set in front of the program."""
        self.program, self.words, self.variables = program, words, dict(variables or {})
        self.options: list[Option] = []
        rest = list(words)
        while rest and rest[0].startswith("-") and rest[0] != "--":
            flag, equals, inline = rest[0].partition("=")
            name = option_name(flag)
            count = 0 if equals or name in self.switches else 2 if name in self.pairs else int(_is_a_value(rest[1:]))
            taken, rest = rest[: count + 1], rest[count + 1 :]
            self.options.append(Option(name, inline if equals else taken[-1] if count else None, taken))
        self.rest = rest

    @classmethod
    def length_of_program(cls, argv: list[str]) -> int:
        """How many of a command's first words name this launcher, or 0."""
        words = [re.sub(r"^python[\d.]*$", "python", posixpath.basename(argv[0])), *argv[1:]]
        skipped = 0
        while words[0] == "python" and words[1:] and _IS_PYTHONS_SWITCH.fullmatch(words[1]):
            del words[1]
            skipped += 1
        return next((len(each) + skipped for each in map(str.split, cls.names) if words[: len(each)] == each), 0)

    @property
    def launcher(self) -> str | None:
        return self.launchers[0]

    def has(self, *names: str) -> bool:
        return any(each.name in names for each in self.options)

    def value(self, *names: str) -> str | None:
        return next((each.value for each in reversed(self.options) if each.name in names), None)

    def count(self, *names: str) -> int | None:
        """None unless it is a number, and not for instance a variable."""
        value = self.value(*names) or ""
        return int(value) or None if value.isascii() and value.isdecimal() and len(value) < 10 else None

    def words_without(self, names: Collection[str]) -> list[str]:
        return [word for each in self.options if each.name not in names for word in each.words]

    def asked_shape(self, files: NamedFiles) -> AskedShape:
        raise NotImplementedError


def _is_a_value(words: list[str]) -> bool:
    """Whether the first of the words after an option is its value. The last word of all is the ranks' own."""
    return len(words) > 1 and not re.match(r"--?[A-Za-z]", words[0]) and not _IS_A_PROGRAM.fullmatch(words[0])


def as_flags(options: Mapping[str, Any], spell: Callable[[str], str] = str) -> list[str]:
    """A job's `options` as words. A list repeats its flag, and a map gives it each key and value, as `--mca` takes."""
    words: list[str] = []
    for key, given in options.items():
        name = spell(key.lstrip("-"))
        flag = f"-{name}" if len(name) == 1 else f"--{name}"
        if isinstance(given, dict):
            words += [word for pair in given.items() for word in (flag, *map(str, pair))]
        elif given is not None and given is not False:
            values = given if isinstance(given, list) else [given]
            words += [word for each in values for word in ([flag] if each is True else [flag, str(each)])]
    return words


def as_script(argv: list[str]) -> list[str]:
    """What one rank runs, as DeepSpeed's and Accelerate's launchers take it: they add `python -u` themselves."""
    is_python = re.fullmatch(r"python[\d.]*", argv[0])
    words = argv[1 + (argv[1:2] == ["-u"]) :] if is_python else argv
    if is_python and words[:1] == ["-m"]:
        return ["--module", *words[1:]]
    is_script = words and not words[0].startswith("-") if is_python else words[0].endswith(".py")
    return words if is_script else ["--no_python", *argv]
