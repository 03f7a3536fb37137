"""How a batch script and the steps that it starts with `srun` answer for each other."""

from __future__ import annotations

import posixpath

from distlab.history.history import History
from distlab.history.roster import Process
from distlab.protocol.events import BatchLaunch, BatchLaunchesStopped

_CANNOT_RUN = 126


def _command(process: Process) -> list[str]:
    """With the watcher off, the lab does not see its own first program in a task give way to the job's."""
    return process.argv[4:] if "import distlab.probe.slurm.task " in "".join(process.argv[3:4]) else process.argv


def is_python(process: Process) -> bool:
    """A task that is `bash -c 'srun ...'` becomes that srun, which is no Python of the job's."""
    argv = _command(process)
    if "import distlab.probe.slurm.client " in "".join(argv[3:4]):
        return False
    name = posixpath.basename(argv[0]) if argv else ""
    return name.startswith("python") or name.endswith(".py") or name in ("torchrun", "accelerate", "deepspeed")


def is_slurms(process: Process) -> bool:
    """Whether it is one of the lab's own Slurm or ssh programs."""
    return any(f"import distlab.probe.{each}." in word for word in _command(process)[:4] for each in ("slurm", "ssh"))


def is_script(process: Process) -> bool:
    return bool(process.identity and process.identity.is_script)


def is_scripts_shell(process: Process) -> bool:
    """Its output may be a copy of every rank's, as after `srun ... | tee`."""
    return is_script(process) and not is_python(process)


def launch_of(history: History, process: Process) -> int:
    """0 for the scenario's own command. Each step, and each further batch script, has the next number."""
    return history.roster.actor(process.id).launch


def is_chore(history: History, task: Process) -> bool:
    """Whether a step's task ran no Python, as `srun hostname` and `srun test -d data` do not."""
    family = (each for each in history.roster.processes.values() if task in each.lineage())
    return not any(each.joining or each.raised or (is_python(each) and not is_slurms(each)) for each in family)


def batch_launch(history: History, process: Process) -> BatchLaunch | None:
    """How Slurm came to start the process or its ancestor. The first release recorded none."""
    launch = launch_of(history, process)
    return next(
        (
            each
            for each in reversed(history.of(BatchLaunch))
            if (each.job, each.launch) == (process.job, launch)
            if not process.preemption or each.time <= process.preemption.time
        ),
        None,
    )


def was_stopped(history: History, process: Process) -> bool:
    """Whether nothing had gone wrong with it before its job cancelled or requeued it."""
    launch, failed_at = launch_of(history, process), process.raised.time if process.raised else process.ended
    since = process.after_preemption.time if process.after_preemption else 0
    stops = history.of(BatchLaunchesStopped)
    return any(x.job == process.job and launch in x.launches and since <= x.time <= failed_at for x in stops)


def is_handled(history: History, process: Process) -> bool:
    """Whether a failure is the script's own doing, or only a chore's status.

    That status is the script's to act on, unless the script ends with it.
    """
    if was_stopped(history, process):
        return True
    status, launch = process.exit and process.exit.status, launch_of(history, process)
    if not launch or is_script(process) or not status or not 0 < status < _CANNOT_RUN:
        return False
    if not is_chore(history, process):
        return False
    principals = history.roster.since_restart(process.job)
    for starter in (each for each in principals if each.exit and each.exit.status == status):
        if is_started_by(history, process, starter):
            steps = [each for each in principals if is_started_by(history, each, starter)]
            if launch == max(launch_of(history, each) for each in steps):
                return False
    return True


def is_started_by(history: History, task: Process, starter: Process) -> bool:
    """Whether `starter` ran the `srun` or `sbatch` that led to the task."""
    if not history.of(BatchLaunch):
        return is_script(starter) and launch_of(history, task) > 0
    caller: Process | None = task
    while caller and (launch := batch_launch(history, caller)):
        caller = history.roster.processes.get(launch.caller or "")
        if caller and starter in caller.lineage():
            return True
    return False


def only_waits_for_steps(history: History, script: Process, live: list[Process]) -> bool:
    """A script that sleeps or computes may yet start the step that the others are waiting for."""
    if not any(is_started_by(history, task, script) for task in live):
        return False
    return not any(
        not each.exit and script in each.lineage() and (is_python(each) or each.argv[:1] == ["sleep"])
        for each in history.roster.processes.values()
        if not is_slurms(each)
    )
