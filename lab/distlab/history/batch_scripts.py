"""How a batch script and the steps that it starts with `srun` answer for each other."""

from __future__ import annotations

import posixpath

from distlab.history.history import History
from distlab.history.roster import Process

_CANNOT_RUN = 126


def is_python(process: Process) -> bool:
    name = posixpath.basename(process.argv[0]) if process.argv else ""
    return name.startswith("python") or name.endswith(".py") or name in ("torchrun", "accelerate", "deepspeed")


def is_slurms(process: Process) -> bool:
    """Whether it is one of the lab's own Slurm or ssh programs."""
    return any(f"import distlab.probe.{each}." in word for word in process.argv[:4] for each in ("slurm", "ssh"))


def is_script(process: Process) -> bool:
    return bool(process.identity and process.identity.is_script)


def is_scripts_shell(process: Process) -> bool:
    """Its output may be a copy of every rank's, as after `srun ... | tee`."""
    return is_script(process) and not is_python(process)


def launch_of(history: History, process: Process) -> int:
    """0 for the batch script, and for every process of a job that has none."""
    return history.roster.actor(process.id).launch


def is_chore(history: History, task: Process) -> bool:
    """Whether a step's task ran no Python, as `srun hostname` and `srun test -d data` do not."""
    family = (each for each in history.roster.processes.values() if task in each.lineage())
    return not any(each.joining or each.raised or (is_python(each) and not is_slurms(each)) for each in family)


def is_handled(history: History, process: Process) -> bool:
    """Whether a failure is only a chore's status, which is the script's to act on unless the script ends with it."""
    status, launch = process.exit and process.exit.status, launch_of(history, process)
    if not launch or not status or not 0 < status < _CANNOT_RUN or not is_chore(history, process):
        return False
    principals = history.roster.since_restart(process.job)
    is_last = launch == max(launch_of(history, each) for each in principals)
    return not (is_last and any(is_script(each) and each.exit and each.exit.status == status for each in principals))


def is_started_by(history: History, task: Process, script: Process) -> bool:
    return is_script(script) and launch_of(history, task) > 0


def only_waits_for_steps(history: History, script: Process, live: list[Process]) -> bool:
    """A script that sleeps or computes may yet start the step that the others are waiting for."""
    if not any(is_started_by(history, task, script) for task in live):
        return False
    return not any(
        not each.exit and script in each.lineage() and (is_python(each) or each.argv[:1] == ["sleep"])
        for each in history.roster.processes.values()
        if not is_slurms(each)
    )
