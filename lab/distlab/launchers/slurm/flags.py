"""Reads the flags of sbatch and srun, which share most of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from distlab.probe.slurm.hostlist import expand
from distlab.scenario.model.problems import brief, nearest

Flags = dict[str, str]
"""Values by long name. A switch has the empty one."""

_COUNTS = "ntasks ntasks-per-node ntasks-per-gpu cpus-per-task cpus-per-gpu"
_IMITATED = f"""
    {_COUNTS} nodes gpus gpus-per-node gpus-per-task gres gpu-bind nodelist exclude distribution
    chdir export output error open-mode job-name signal tres-per-task dependency time
"""
# They choose a queue, hardware or limits, none of which the lab has.
_WITHOUT_EFFECT = """
    account acctg-freq begin cluster-constraint clusters comment constraint core-spec cores-per-socket cpu-freq
    deadline delay-boot extra extra-node-info gpu-freq gres-flags hint licenses mail-type
    mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network ntasks-per-core partition power prefer
    priority profile qos reservation segment sockets-per-node switches thread-spec threads-per-core
    time-min tmp wckey
"""
_SWITCHES = """
    contiguous exclusive nice no-kill overcommit oversubscribe propagate quiet reboot spread-job use-min-nodes verbose
"""
_UNSUPPORTED = """
    bb bbf bcast container container-id container-image container-mounts epilog export-file gid gpus-per-socket
    het-group hold multi-prog no-allocate nodefile ntasks-per-socket prolog pty task-epilog task-prolog
    test-only tres-bind uid x11
"""
_ONLY_FOR_STEPS = "relative input accel-bind cpu-bind jobid mpi msg-timeout threads wait"
_TAKE_VALUES = {
    "sbatch": f"{_IMITATED} {_WITHOUT_EFFECT} array batch kill-on-invalid-dep wait-all-nodes wrap".split(),
    "srun": f"{_IMITATED} {_WITHOUT_EFFECT} {_ONLY_FOR_STEPS}".split(),
}
_TAKE_NONE = {
    "sbatch": f"{_SWITCHES} get-user-env ignore-pbs no-requeue parsable requeue wait".split(),
    "srun": f"""{_SWITCHES} label kill-on-bad-exit disable-status exact immediate overlap preserve-env
        external-launcher quit-on-interrupt resv-ports unbuffered whole""".split(),
}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks", "workdir": "chdir", "cluster": "clusters"}
_SHORT_FORMS = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency E:preserve-env
    e:error
    F:nodefile G:gpus H:hold I:immediate i:input J:job-name K:kill-on-bad-exit k:no-kill L:licenses l:label
    M:clusters m:distribution N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet q:qos r:relative
    S:core-spec s:oversubscribe T:threads t:time u:unbuffered v:verbose W:wait w:nodelist X:disable-status
    x:exclude Z:no-allocate
"""
_LETTERS = dict(pair.split(":") for pair in _SHORT_FORMS.split())
_COUNT = r"0*[1-9]\d{0,5}"
_TYPED_GPUS = r"(?:[\w.-]+:)?\d{1,4}(?:,(?:[\w.-]+:)?\d{1,4})*"
_INDEXES = r"\d{1,7}(-\d{1,7}(:0*[1-9]\d{0,6})?)?"
_FORMS = dict.fromkeys(_COUNTS.split(), (_COUNT, "a count of 1 or more")) | {
    "nodes": (rf"{_COUNT}(-{_COUNT})?", "a count such as 2, or a range such as 2-4"),
    "relative": (r"\d{1,6}", "a node's number"),
    "gpus": (_TYPED_GPUS, "a count, as in 4 or a100:4"),
    "gpus-per-node": (_TYPED_GPUS, "a count, as in 4 or a100:4"),
    "gpus-per-task": (_TYPED_GPUS, "a count, as in 1 or a100:1"),
    "gres": (r"[\w./-]+([:=][\w.-]+)*(,[\w./-]+([:=][\w.-]+)*)*", "resources such as gpu:4"),
    "signal": (r"([RBrb]{1,2}:)?\w+(@\d{1,5})?", "a signal and its seconds of warning, as in USR1@90 or B:USR1@90"),
    "open-mode": (r"(?i:[at]\w*)", "append or truncate"),
    "array": (rf"{_INDEXES}(,{_INDEXES})*(%\d{{1,7}})?", "indexes such as 0-3, 1,5 or 0-8:2%1"),
    "time": (r"(?i:-1|infinite|unlimited)|(\d{1,6}-)?\d{1,9}(:\d{1,9}){0,2}", "a limit such as 30 or 1-12:00:00"),
    "tres-per-task": (r"[\w/:.-]+[=:]\d{1,4}(,[\w/:.-]+[=:]\d{1,4})*", "counts such as cpu=4,gres/gpu=1"),
    "immediate": (r"\d{0,6}", "seconds"),
}
# The variables that srun reads. Of two for one flag, the later wins.
_SRUN_VARIABLES = """
    NPROCS:ntasks NTASKS:ntasks JOB_NUM_NODES:nodes NTASKS_PER_NODE:ntasks-per-node NTASKS_PER_GPU:ntasks-per-gpu
    TRES_PER_TASK:tres-per-task CPUS_PER_TASK:cpus-per-task CPUS_PER_GPU:cpus-per-gpu GPUS:gpus GRES:gres
    GPUS_PER_NODE:gpus-per-node GPUS_PER_TASK:gpus-per-task GPU_BIND:gpu-bind DISTRIBUTION:distribution
    EXPORT_ENV:export KILL_BAD_EXIT:kill-on-bad-exit LABELIO:label OPEN_MODE:open-mode OVERCOMMIT:overcommit
    OVERLAP:overlap EXACT:exact EXCLUSIVE:exclusive DISABLE_STATUS:disable-status STDOUTMODE:output
    EXTERNAL_LAUNCHER:external-launcher STDERRMODE:error REMOTE_CWD:chdir WORKING_DIR:chdir
"""
_SBATCH_VARIABLES = """
    ACCOUNT:account ARRAY_INX:array CPUS_PER_GPU:cpus-per-gpu DISTRIBUTION:distribution ERROR:error EXPORT:export
    EXCLUSIVE:exclusive GPU_BIND:gpu-bind GPUS:gpus GPUS_PER_NODE:gpus-per-node GPUS_PER_TASK:gpus-per-task GRES:gres
    JOB_NAME:job-name NO_REQUEUE:no-requeue OPEN_MODE:open-mode OUTPUT:output PARTITION:partition QOS:qos
    REQUEUE:requeue SIGNAL:signal TIMELIMIT:time WAIT:wait
"""
_VARIABLES = {
    "srun": [f"SLURM_{each}" for each in _SRUN_VARIABLES.split()]
    + ["SRUN_CPUS_PER_TASK:cpus-per-task", "SRUN_EXPORT_ENV:export", "SRUN_OUTPUT:output", "SRUN_ERROR:error"],
    "sbatch": [f"SBATCH_{each}" for each in _SBATCH_VARIABLES.split()],
}


class BadFlag(ValueError):
    """Slurm would refuse it too."""


class UnsupportedFlag(ValueError):
    """Slurm, or a site's plugin, may well accept it."""

    place = ""
    """The script's line, if it is from one."""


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
        flags |= _per_task(value) if name == "tres-per-task" else {}
    if rest[:1] == [":"]:
        raise UnsupportedFlag(f"heterogeneous jobs (`{program} ... :`)")
    return flags, rest


def flags_from_variables(program: str, variables: Mapping[str, str]) -> Flags:
    """What the program takes from its environment, unless it is given the flag."""
    flags: Flags = {}
    for name, _, flag in (each.partition(":") for each in _VARIABLES[program]):
        value = variables.get(name)
        is_switch = flag in _TAKE_NONE[program] and flag != "kill-on-bad-exit"
        if value and not (is_switch and value.lower() in ("0", "no")):
            try:
                flags |= parse_flags(program, [f"--{flag}" if is_switch else f"--{flag}={value}"])[0]
            except BadFlag as error:
                raise BadFlag(f"{name}: {error}") from None
    return flags


def _per_task(resources: str) -> Flags:
    """`--tres-per-task` is another spelling of two flags."""
    flags = {}
    for each in resources.split(","):
        *names, number = re.split("[/:=]", each)
        if names == ["cpu"] and int(number):
            flags["cpus-per-task"] = number
        elif names[:2] == ["gres", "gpu"]:
            flags["gpus-per-task"] = ":".join([*names[2:], number])
    return flags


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
    if name == "input" and value not in ("all", "none", "/dev/null"):
        raise UnsupportedFlag(f"`{program} --input={brief(value)[1:-1]}`")
    if name == "distribution" and re.split("[:,]", value)[0] not in ("block", "cyclic", "*"):
        raise UnsupportedFlag(f"`{program} --distribution={brief(value)[1:-1]}`")


def count(flags: Flags, name: str) -> int | None:
    """A flag's number: the least of a range of nodes, or the sum over types of GPU."""
    if name not in flags:
        return None
    return sum(int(each.rpartition(":")[2].partition("-")[0]) for each in flags[name].split(","))


def gpus_per_node(flags: Flags) -> int | None:
    """What `--gres` or `--gpus-per-node` asks for on every node."""
    entries = [re.split("[:=]", each.removeprefix("gres/")) for each in flags.get("gres", "").split(",")]
    if gres := [int(entry[-1]) if entry[-1].isdecimal() else 1 for entry in entries if entry[0] == "gpu"]:
        return sum(gres)
    return 0 if flags.get("gres", "").lower() == "none" else count(flags, "gpus-per-node")


def named_hosts(flags: Flags, name: str) -> list[str]:
    if "/" in flags.get(name, ""):
        raise UnsupportedFlag(f"a file as `--{name}`")
    try:
        return list(dict.fromkeys(expand(flags.get(name, ""))))
    except ValueError as error:
        raise BadFlag(str(error)) from None


def time_limit_s(flags: Flags) -> int | None:
    """None if there is none. Slurm rounds a limit up to minutes."""
    days, dash, clock = flags.get("time", "0").rpartition("-")
    if not clock[0].isdecimal() or (dash and not days):
        return None
    parts = [int(each) for each in clock.split(":")]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) * 60 or None
