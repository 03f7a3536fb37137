"""What a container's command says: how many ranks it starts, and which scripts and folders it names.

This only reads the text, so each answer is a good guess. `--ranks-per-node` and `project` overrule them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from distlab.protocol.variables import expand_variables
from distlab.scenario.model.pods import Container, expand_references

_TORCHRUN = re.compile(r"\b(torchrun|torch\.distributed\.(run|launch)|tune run)\b")
_WORD = r"""(?<![^\s;&|("'=])"""
_SCRIPT = re.compile(rf"""{_WORD}(?<!=)([\w./-]+\.(?:py|sh))(?![^\s;&|)"'])""")
_MODULE = re.compile(r"\s(?:-m|--module)\s+(?:-\S+\s+)*([A-Za-z_][\w.]*)")
_FOLDER = re.compile(r"""\b(?:cd|pushd)\s+["']?(/[\w./-]*)""")
_WRITTEN = re.compile(r"""(?:>|\btee|\s-[oO])\s*["']?([\w./-]+)""")
_ASSIGNED = re.compile(rf"""{_WORD}(\w+)=["']?([^\s;"']+)""")
_WITH_DEFAULT = re.compile(r"\$\{(\w+):?[-=]([^}]*)\}")


@dataclass(frozen=True)
class CommandText:
    text: str
    variables: dict[str, str]

    @classmethod
    def of(cls, container: Container, words: list[str], given: dict[str, str]) -> CommandText:
        variables = dict(given)
        for each in container.variables:
            if each.name not in given and not (each.secret or each.is_address):
                variables[each.name] = expand_references(each.text, variables)
        return cls("", variables).followed_by(" ".join(expand_references(word, variables) for word in words))

    def followed_by(self, script: str) -> CommandText:
        """With the lines of a shell script, whose variables are replaced as far as they are known."""
        variables = dict(self.variables)
        script = re.sub(r"(?m)^\s*#.*", "", script.replace("\\\n", " "))
        script = _WITH_DEFAULT.sub(lambda found: variables.get(found[1]) or found[2], script)
        for name, value in _ASSIGNED.findall(script):
            variables[name] = expand_variables(value, variables)
        return CommandText(f"{self.text}\n{expand_variables(script, variables)}", variables)

    @property
    def scripts(self) -> list[str]:
        """Less those that the command writes itself."""
        written = _WRITTEN.findall(self.text)
        return [each for each in dict.fromkeys(_SCRIPT.findall(self.text)) if each not in written]

    @property
    def module_files(self) -> list[str]:
        """Where each module that it runs with `-m` would be, if that is the job's own."""
        paths = [name.replace(".", "/") for name in _MODULE.findall(self.text)]
        return [file for path in paths for file in (f"{path}.py", f"{path}/__main__.py")]

    @property
    def folders(self) -> list[str]:
        return [each.rstrip("/") or "/" for each in _FOLDER.findall(self.text)]

    def _flag(self, name: str) -> str | None:
        found = re.findall(rf"""--{name.replace("-", "[-_]")}[=\s]+["']?([^\s"';]+)""", self.text)
        return found[-1] if found else None

    def torchrun_nodes(self) -> int | None:
        """None for a range, or a variable that is not known."""
        return 1 if "--standalone" in self.text else as_count(self._flag("nnodes") or self._flag("nnode") or "1")

    def ranks_wanted(self, pods: int) -> str | None:
        """What it tells a launcher to start in each pod: a count, or a word such as `auto`. None with no launcher."""
        if _TORCHRUN.search(self.text):
            return self._flag("nproc-per-node") or self._flag("nproc") or self.variables.get("PET_NPROC_PER_NODE", "1")
        if re.search(r"\baccelerate[ -]launch\b", self.text):
            total = as_count(self._flag("num-processes"))
            return str(max(1, total // pods)) if total else "unknown"
        return self._flag("num-gpus") or "unknown" if re.search(r"(?<![-\w/])deepspeed\s", self.text) else None


def as_count(word: str | None) -> int | None:
    return int(word) if word and re.fullmatch(r"[1-9][0-9]{0,8}", word) else None
