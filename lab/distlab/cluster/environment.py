"""The variables that a node's processes get. None of the caller's get there unless Python needs them."""

from __future__ import annotations

import re

from distlab.base.caller import Caller
from distlab.cluster.node_settings import user_name
from distlab.protocol.node_paths import BIN, LIBRARY
from distlab.protocol.variables import expand_variables
from distlab.runtimes.base import System
from distlab.scenario.model.scenario import Job

_FIXED = {
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "PYTHONBREAKPOINT": "distlab.probe.debugger.attach",
    # All nodes share this machine's cores, and thread pools that spin would starve each other.
    "OMP_NUM_THREADS": "1",
    # Folders that are on one disk for the caller are mounts of their own in a node.
    "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "offline",
}
# The caller's values describe the caller's own shell or allocation, and would be wrong for a rank.
_NEVER_PASSED = re.compile(r"(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)$|(MASTER|SLURM|OMPI|PMIX?|DISTLAB)_|_$")


def withheld_variables(caller: Caller, system: System) -> set[str]:
    """The names of the caller's variables that a job gets only through `pass_env`."""
    names = caller.variables.keys() - base_environment(system, caller.home_in_nodes).keys()
    return {name for name in names if name.isascii() and name.isidentifier() and not _NEVER_PASSED.match(name)}


def base_environment(system: System, home: str) -> dict[str, str]:
    variables = _FIXED | dict(system.variables) | {"HOME": home, "USER": user_name(), "LOGNAME": user_name()}
    variables["PATH"] = f"{variables.get('PATH', '/usr/local/bin:/usr/bin:/bin')}:{BIN}"
    return with_probe(variables)


def with_probe(variables: dict[str, str]) -> dict[str, str]:
    others = [each for each in variables.get("PYTHONPATH", "").split(":") if each and each != LIBRARY]
    return variables | {"PYTHONPATH": ":".join([LIBRARY, *others])}


def job_environment(job: Job, inherited: dict[str, str], caller: Caller) -> dict[str, str]:
    """`inherited` with the job's own variables on top, in whose values `$NAME` is replaced too."""
    variables = inherited | {name: caller.variables[name] for name in job.pass_env if name in caller.variables}
    return with_probe(variables | {name: expand_variables(value, variables) for name, value in job.env.items()})
