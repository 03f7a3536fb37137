"""Reads the flags of sbatch and srun, which share most of them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from distlab.scenario.model.problems import brief, nearest

Flags = dict[str, str]
"""Values by long name. A switch has the empty one."""

_COUNTS = "ntasks ntasks-per-node ntasks-per-gpu cpus-per-task"
_IMITATED = f"""
    {_COUNTS} nodes gpus gpus-per-node gpus-per-task gres gpu-bind nodelist exclude distribution
    chdir export output error open-mode job-name signal
"""
# They choose a queue, hardware or limits, none of which the lab has.
_WITHOUT_EFFECT = """
    account acctg-freq begin cluster-constraint clusters comment constraint core-spec cores-per-socket cpu-freq
    cpus-per-gpu deadline delay-boot dependency extra extra-node-info gpu-freq gres-flags hint licenses mail-type
    mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network ntasks-per-core partition power prefer
    priority profile qos reservation segment sockets-per-node switches thread-spec threads-per-core time
    time-min tmp wckey
"""
_SWITCHES = """
    contiguous exclusive nice no-kill overcommit oversubscribe propagate quiet reboot spread-job use-min-nodes verbose
"""
_UNSUPPORTED = """
    bb bbf bcast container container-id container-image container-mounts epilog export-file gid gpus-per-socket
    het-group hold input multi-prog no-allocate nodefile ntasks-per-socket prolog pty task-epilog task-prolog
    test-only tres-bind tres-per-task uid wrap x11
"""
_TAKE_VALUES = {
    "sbatch": f"{_IMITATED} {_WITHOUT_EFFECT} array batch kill-on-invalid-dep wait-all-nodes".split(),
    "srun": f"{_IMITATED} {_WITHOUT_EFFECT} relative accel-bind cpu-bind jobid mpi msg-timeout threads wait".split(),
}
_TAKE_NONE = {
    "sbatch": f"{_SWITCHES} get-user-env ignore-pbs no-requeue parsable requeue wait".split(),
    "srun": f"{_SWITCHES} label kill-on-bad-exit disable-status exact immediate overlap resv-ports unbuffered".split(),
}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks", "workdir": "chdir", "cluster": "clusters"}
_SHORT_FORMS = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error
    F:nodefile G:gpus H:hold I:immediate i:input J:job-name K:kill-on-bad-exit k:no-kill L:licenses l:label
    M:clusters m:distribution N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet q:qos r:relative
    S:core-spec s:oversubscribe T:threads t:time u:unbuffered v:verbose W:wait w:nodelist X:disable-status
    x:exclude Z:no-allocate
"""
_LETTERS = dict(pair.split(":") for pair in _SHORT_FORMS.split())
_COUNT = r"0*[1-9]\d{0,5}"
_TYPED_GPUS = r"(?:[\w.-]+:)?\d{1,4}(?:,(?:[\w.-]+:)?\d{1,4})*"
_FORMS = dict.fromkeys(_COUNTS.split(), (_COUNT, "a count of 1 or more")) | {
    "nodes": (rf"{_COUNT}(-{_COUNT})?", "a count such as 2, or a range such as 2-4"),
    "relative": (r"\d{1,6}", "a node's number"),
    "gpus": (_TYPED_GPUS, "a count, as in 4 or a100:4"),
    "gpus-per-node": (_TYPED_GPUS, "a count, as in 4 or a100:4"),
    "gpus-per-task": (_TYPED_GPUS, "a count, as in 1 or a100:1"),
    "gres": (r"[\w./-]+([:=][\w.-]+)*(,[\w./-]+([:=][\w.-]+)*)*", "resources such as gpu:4"),
    "signal": (r"([RBrb]{1,2}:)?\w+(@\d{1,5})?", "a signal and its seconds of warning, as in USR1@90 or B:USR1@90"),
    "open-mode": ("append|truncate", "append or truncate"),
    "array": (r"\d{1,7}[\d,:%-]*", "indexes such as 0-3"),
}


class BadFlag(ValueError):
    """Slurm would refuse it too."""


class UnsupportedFlag(ValueError):
    """Slurm, or a site's plugin, may well accept it."""


def parse_flags(program: str, words: Iterable[str]) -> tuple[Flags, list[str]]:
    """The leading flags, and the words from the first that is none."""
    flags: Flags = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        if (word := rest.pop(0)) == "--":
            break
        if word.startswith("--"):
            typed, equals, value = word[2:].partition("=")
            name, has_value = _long_name(program, typed, f"--{typed}"), bool(equals)
        else:
            name, value = _long_name(program, _LETTERS.get(word[1], ""), word[:2]), word[2:].removeprefix("=")
            if value and name not in _TAKE_VALUES[program] and not value.isdecimal():
                rest.insert(0, f"-{value}")
                value = ""
            has_value = bool(value)
        if name in _TAKE_VALUES[program] and not has_value:
            if not rest:
                raise BadFlag(f"{word} needs a value")
            value = rest.pop(0)
        _require_form(program, name, value)
        # Of `--requeue` and `--no-requeue`, the later wins.
        flags |= {"requeue": "no"} if name == "no-requeue" else {name: value}
    if rest[:1] == [":"]:
        raise UnsupportedFlag(f"heterogeneous jobs (`{program} ... :`)")
    return flags, rest


def _long_name(program: str, typed: str, shown: str) -> str:
    """As with getopt, the start of a name will do if only one name starts so."""
    supported = _TAKE_VALUES[program] + _TAKE_NONE[program]
    known, typed = supported + _UNSUPPORTED.split(), typed.replace("_", "-")
    typed = _ALIASES.get(typed, typed)
    names = [typed] if typed in known else [name for name in known if typed and name.startswith(typed)]
    if len(names) > 1:
        raise BadFlag(f"{shown} is ambiguous: it could be {', '.join(f'--{name}' for name in sorted(names))}")
    if names and names[0] in supported:
        return names[0]
    close = None if names else nearest(typed, supported)
    flag = brief(f"{program} {shown}").strip("'")
    raise UnsupportedFlag(f"`{flag}`{f' (did you mean --{close}?)' if close else ''}")


def _require_form(program: str, name: str, value: str) -> None:
    if name in _FORMS and not re.fullmatch(_FORMS[name][0], value, re.ASCII):
        raise BadFlag(f"--{name} needs {_FORMS[name][1]}, not {brief(value)}")
    if name == "distribution" and re.split("[:,]", value)[0] not in ("block", "cyclic", "*"):
        raise UnsupportedFlag(f"`{program} --distribution={brief(value)[1:-1]}`")


def count(flags: Flags, name: str) -> int | None:
    """A flag's number: the least of a range of nodes, or the sum over types of GPU."""
    if name not in flags:
        return None
    return sum(int(each.rpartition(":")[2].partition("-")[0]) for each in flags[name].split(","))


def gpus_on_node(flags: Flags, nodes: int, tasks_on_node: int) -> int | None:
    """How many GPUs the flags ask for on one node, or None if they say nothing of GPUs."""
    entries = [re.split("[:=]", each.removeprefix("gres/")) for each in flags.get("gres", "").split(",")]
    if gres := [int(entry[-1]) if entry[-1].isdecimal() else 1 for entry in entries if entry[0] == "gpu"]:
        return sum(gres)
    if (total := count(flags, "gpus")) is not None and "gpus-per-node" not in flags:
        return -(-total // nodes)
    if (each := count(flags, "gpus-per-task")) is not None and "gpus-per-node" not in flags:
        return each * tasks_on_node
    return 0 if flags.get("gres", "").lower() == "none" else count(flags, "gpus-per-node")
