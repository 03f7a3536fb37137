"""Shell scripts that launch a job, and so cannot be what one rank runs."""

from __future__ import annotations

import os
import posixpath
import re

from distlab.launchers.commands.files import NamedFiles
from distlab.launchers.commands.prefix import split_prefix
from distlab.scenario.model import limits

SHELLS = ("bash", "sh", "zsh")
# A call that is indented may be in a branch that a rank does not take.
_CALL = r"(?m)^(?:\w+=[^\s\"'(`]*[ \t]+|(?:exec|time|nohup)[ \t]+)*(?:[^\s#=]*/)?(?:{})"
_REACHES_OTHER_NODES = re.compile(_CALL.format(r"(?:srun|sbatch|mpirun|mpiexec|pdsh)\s|deepspeed\s.*(?:hostfile|-H\b)"))
_STARTS_RANKS = re.compile(_CALL.format(r"(?:torchrun|deepspeed|accelerate launch)\s"))
_HAS_DIRECTIVES = re.compile(r"(?:[ \t\r]*(?:#[^\n]*)?\n)*?#SBATCH\b")


def launcher_of_script(argv: list[str], files: NamedFiles) -> str | None:
    """`sbatch` for a batch script that starts ranks, and `head` for any other script that reaches other nodes."""
    argv = split_prefix(argv)[1]
    has_shell = posixpath.basename(argv[0]) in SHELLS
    name = "".join(argv[has_shell:][:1])
    if not os.path.isfile(path := files.path(name)) or not os.access(path, os.R_OK):
        return None
    with path.open(errors="replace") as file:
        text = file.read(limits.FILE_BYTES).replace("\\\n", " ")
    if not (has_shell or re.match(r"#!.*sh\b", text)):
        return None
    reaches_others = _REACHES_OTHER_NODES.search(text)
    if _HAS_DIRECTIVES.match(text):
        return "sbatch" if reaches_others or _STARTS_RANKS.search(text) else None
    return "head" if reaches_others and not re.search("--no_ssh\\s", text) else None
