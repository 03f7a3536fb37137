"""The lab's slurmctld: the queue of jobs, and the answers to Slurm's programs."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import ClassVar

from distlab.cluster.tunnel import Tunnel
from distlab.history.batch_scripts import is_handled
from distlab.history.roster import Process
from distlab.launchers.base import Launcher, Layout, PreemptionPolicy, Start
from distlab.launchers.slurm.call import Call
from distlab.launchers.slurm.flags import BadFlag, UnsupportedFlag
from distlab.launchers.slurm.job import BatchJob
from distlab.launchers.slurm.programs import control, listing, submitting
from distlab.launchers.slurm.queue import Queue
from distlab.launchers.slurm.spool import PROBES, Spool
from distlab.launchers.slurm.step import Services
from distlab.probe.slurm import frames
from distlab.protocol.reports import OutputFilesTunnel, SrunTunnel

_PROGRAMS: dict[str, Callable[[Queue, Call], None]] = {
    "sacct": listing.sacct,
    "sbatch": submitting.sbatch,
    "scancel": control.scancel,
    "scontrol": control.scontrol,
    "squeue": listing.squeue,
    "srun": submitting.srun,
}
_RELEASE = "26.05.0"
_NO_NVIDIA_SMI = re.compile(r"nvidia-smi: (command )?not found")


class WithSlurm(Launcher):
    """A launcher whose processes may call Slurm's programs, once it has installed its spool."""

    probes = PROBES
    lacks: ClassVar[dict[str, str]] = {}
    """The programs that make no sense under it, each with its name in the refusal."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.spool = Spool(layout)
        self._services = Services(layout, self.spool)
        self.queue = Queue(self._services)
        self._writer: Start | None = None

    def login_variables(self, node: str) -> dict[str, str]:
        """What lets a process that is no part of any Slurm job find the programs."""
        return {"PATH": f"{self.spool.programs}:{self.layout.environment(node)['PATH']}"}

    def on_tunnel(self, tunnel: Tunnel) -> bool:
        if isinstance(tunnel.opening, OutputFilesTunnel):
            self._services.files.attach(tunnel)
        elif isinstance(tunnel.opening, SrunTunnel):
            caller = self.layout.history.roster.processes[tunnel.opening.process]
            Call(tunnel, tunnel.opening.size, caller, self._serve)
        return isinstance(tunnel.opening, OutputFilesTunnel | SrunTunnel)

    def _serve(self, call: Call) -> None:
        if refused := self.lacks.get(call.request.program):
            raise UnsupportedFlag(refused)
        if call.request.words[:1] in (["--version"], ["-V"]):
            call.print(f"slurm {_RELEASE}")
            call.exit(0)
        else:
            _PROGRAMS[call.request.program](self.queue, call)

    def on_output(self, process: Process, lines: list[str]) -> None:
        writer = self._services.files.writer
        if self.layout.history.run.gpus == "none" and writer and any(map(_NO_NVIDIA_SMI.search, lines)):
            writer.send(frames.pack("gpu-wanted:nvidia-smi"))

    def on_bytes(self, process: Process, data: bytes, is_error: bool) -> None:
        self._services.sinks_of(process)[is_error](data)

    def on_tick(self) -> None:
        files, layout = self._services.files, self.layout
        self.queue.advance(may_start=files.writer is not None)
        if self.queue.is_idle:
            if files.writer:
                files.close()
                self._writer = None
        elif self._writer is None and any(job.submission.script or job.steps for job in self.queue.jobs):
            argv = self.spool.command("output_writer")
            self._writer = Start(layout.first_node, argv, {"role": "launcher"}, is_command=False, may_be_warm=False)
            layout.start(self._writer)

    def is_failing(self, starts: list[Start]) -> bool:
        if any(job.is_flushing for job in self.queue.running):
            return False  # The lab would end the job, and the file would lack the lines that say why it failed.
        history = self.layout.history
        processes = [start.process for start in starts if start.process]
        return any(history.has_failed(each) and not is_handled(history, each) for each in processes)

    def has_succeeded(self) -> bool:
        """A submitter is the user's own program, and may fail after all its jobs' ranks have ended well."""
        return not any(job.submission.script or job.steps for job in self.queue.jobs) and super().has_succeeded()

    @property
    def _exposed(self) -> list[BatchJob]:
        """The jobs that a preemption takes. One whose own job runs may be waiting for it, and would submit it again."""
        running = self.queue.running
        warned = [job for job in running if job.is_warned]
        return warned or [job for job in running if not any(other.descends_from(job) for other in running)]

    def preemption_policy(self) -> PreemptionPolicy:
        jobs = self._exposed
        try:
            return jobs[0].submission.preemption_policy() if jobs else PreemptionPolicy()
        except BadFlag:
            return PreemptionPolicy(requeues=jobs[0].submission.may_requeue)

    def on_warning(self, have_ranks_had_sigterm: bool) -> None:
        for job in self._exposed:
            job.warn(have_ranks_had_sigterm)

    def preemptible(self) -> list[Start] | None:
        if self.queue.is_idle or (len(self.queue.jobs) == 1 and self.queue.jobs[0].submission.call is None):
            return None
        return [start for job in self._exposed for start in job.starts]

    def requeue(self, was_requested: bool) -> bool:
        for job in self._exposed:
            # A script that submits its successor expects a time limit, at which nothing is requeued.
            has_successor = any(each.parent is job and each.state == "PENDING" for each in self.queue.jobs)
            goes_on = job.submission.may_requeue and (was_requested or not has_successor)
            job.settle("PENDING" if goes_on else "PREEMPTED")
        return not self.queue.is_idle
