"""Shell scripts that launch a job, and so cannot be what one rank runs."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping

from distlab.launchers.commands.base import AskedShape
from distlab.launchers.commands.files import NamedFiles
from distlab.launchers.commands.prefix import split_prefix
from distlab.scenario.loading.manifests.commands import CommandText, as_count
from distlab.scenario.model import limits

SHELLS = ("bash", "sh", "zsh")
# A call that is indented may be in a branch that a rank does not take.
_CALL = r"(?m)^(?:\w+=[^\s\"'(`]*[ \t]+|(?:exec|time|nohup)[ \t]+)*(?:[^\s#=]*/)?(?:{})"
_REACHES_OTHER_NODES = re.compile(_CALL.format(r"(?:srun|sbatch|mpirun|mpiexec|pdsh)\s|deepspeed\s.*(?:hostfile|-H\b)"))
_STARTS_RANKS = re.compile(_CALL.format(r"(?:deepspeed|accelerate launch)\s"))
_RUNS_TORCHRUN = re.compile(
    _CALL.format(r"(?:torchrun|python[\d.]*(?: +-u)? +-m +torch\.distributed\.(?:run|launch))\s")
)
_IS_GIVEN_A_RANK = re.compile(r"\$(?:RANK\b|\{RANK\})")
_ARGUMENT = re.compile(r"\$(?:([1-9])|\{([1-9])(?::?-[^}]*)?\})")
_FOLLOW_THE_CLUSTER = ("NNODES", "NPROC_PER_NODE")
_HAS_DIRECTIVES = re.compile(r"(?:[ \t\r]*(?:#[^\n]*)?\n)*?#SBATCH\b")


def launcher_of_script(argv: list[str], files: NamedFiles) -> str | None:
    """`sbatch` for a batch script that starts ranks, `head` if it reaches other nodes, `per-node` for a torchrun."""
    text, _ = _read(argv, files)
    reaches_others, runs_torchrun = _REACHES_OTHER_NODES.search(text), _RUNS_TORCHRUN.search(text)
    if _HAS_DIRECTIVES.match(text):
        return "sbatch" if reaches_others or runs_torchrun or _STARTS_RANKS.search(text) else None
    if reaches_others:
        return None if re.search("--no_ssh\\s", text) else "head"
    return "per-node" if runs_torchrun and not _IS_GIVEN_A_RANK.search(text) else None


def shape_of_script(argv: list[str], env: Mapping[str, str], files: NamedFiles) -> AskedShape:
    """What its torchrun asks for. The lab cannot change a script, so the cluster has to fit it."""
    text, arguments = _read(argv, files)
    numbered = dict(enumerate(arguments, 1))
    text = _ARGUMENT.sub(lambda found: numbered.get(int(found[1] or found[2]), found[0]), text)
    variables = dict.fromkeys(_FOLLOW_THE_CLUSTER, "any") | dict(env) | split_prefix(argv)[0]
    script = CommandText("", variables).followed_by(text)
    return AskedShape(script.torchrun_nodes(), as_count(script.ranks_wanted(1)))


def _read(argv: list[str], files: NamedFiles) -> tuple[str, list[str]]:
    """The script's text and its arguments. The text is empty if the command runs no shell script."""
    argv = split_prefix(argv)[1]
    has_shell = posixpath.basename(argv[0]) in SHELLS
    name = "".join(argv[has_shell:][:1])
    if not os.path.isfile(path := files.path(name)) or not os.access(path, os.R_OK):
        return "", []
    with path.open(errors="replace") as file:
        text = file.read(limits.FILE_BYTES).replace("\\\n", " ")
    return text if has_shell or re.match(r"#!.*sh\b", text) else "", argv[has_shell + 1 :]
