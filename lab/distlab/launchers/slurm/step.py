"""One step of a job, from the call of `srun` to its exit status."""

from __future__ import annotations

import itertools
import math
import os
import posixpath
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from distlab.history.roster import Process
from distlab.launchers.base import Layout, Start
from distlab.launchers.slurm.allocation import Allocation, flag_variables
from distlab.launchers.slurm.call import Call
from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag, flags_from_variables, parse_flags
from distlab.launchers.slurm.output_files import OutputFiles, Sink, Sinks, discard, labelled
from distlab.launchers.slurm.placement import NoRoom, Share, TooFewGpus, bound_gpus, place_step, step_flags
from distlab.launchers.slurm.spool import Spool
from distlab.probe.slurm import task
from distlab.protocol.codes import Identity
from distlab.protocol.events import Remark
from distlab.protocol.requests import Signal

KILL_WAIT_S = 30.0
_NOTED_WAIT_S = 10.0
_SECOND_INTERRUPT_S = 1.0
_FORCE_TERMINATION = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_MPI_DAEMONS = ("prted", "orted", "hydra_pmi_proxy")
_KEPT_BY_PRESERVE_ENV = ("SLURM_NNODES", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE")


@dataclass
class Services:
    """What all the Slurm jobs within one of the scenario's jobs share."""

    layout: Layout
    spool: Spool
    files: OutputFiles = field(default_factory=OutputFiles)
    launches: Iterator[int] = field(default_factory=itertools.count)
    started: list[tuple[Start, Sinks]] = field(default_factory=list)

    def start(self, start: Start, sinks: Sinks) -> None:
        if sinks[0] is not sinks[1]:
            start.env[task.SPLIT] = "1"
        self.started.append((start, sinks))
        self.layout.start(start)

    def sinks_of(self, process: Process) -> Sinks:
        root = process.lineage()[-1]
        return next((sinks for start, sinks in reversed(self.started) if start.process is root), (discard, discard))


@dataclass(frozen=True)
class StepRequest:
    own: Flags
    flags: Flags
    """With those from srun's variables."""
    argv: list[str]

    @classmethod
    def of(cls, call: Call) -> StepRequest:
        own, argv = parse_flags("srun", call.request.words)
        if not argv:
            raise BadFlag("No command given to execute")
        if ":" in argv:
            raise UnsupportedFlag("heterogeneous jobs (`srun ... :`)")
        flags, warning = step_flags(own, flags_from_variables("srun", call.request.env))
        if "external-launcher" in flags or posixpath.basename(argv[0]) in _MPI_DAEMONS:
            # The daemons that mpirun starts may use all that the job has, and are in no other step's way.
            flags = {name: value for name, value in flags.items() if "gpu" not in name and "-per-task" not in name}
            flags |= {"external-launcher": "", "overlap": ""}
        if warning:
            call.complain(f"warning: {warning}")
        return cls(own, flags, argv)


class Step:
    def __init__(self, call: Call, request: StepRequest, services: Services) -> None:
        self.call, self._request, self._services = call, request, services
        self.number: int | None = None
        """None while it waits for room."""
        self.launch = 0
        self.held: dict[str, Share] = {}
        """What other steps have to wait for, by host."""
        self.tasks: list[Start] = []
        self.status: int | None = None
        self._signals: list[int] = []
        self._asked_at = time.monotonic()
        self._interrupt_aborts_until, self._kill_at = -math.inf, math.inf
        self._has_said_it_waits = self._has_noted_its_wait = self._is_terminated = False
        self._is_flushed: Callable[[], bool] | None = None
        self._has_files = bool(request.flags.keys() & {"output", "error"})

    @property
    def name(self) -> str:
        return self._request.own.get("job-name", posixpath.basename(self._request.argv[0]))

    @property
    def is_launchers(self) -> bool:
        """Its tasks are another launcher's daemons. Their ranks belong with those that its caller starts."""
        return "external-launcher" in self._request.flags

    @property
    def is_over(self) -> bool:
        return self.status is not None

    @property
    def is_running(self) -> bool:
        return self.number is not None and not self.is_over

    def place(self, allocation: Allocation, taken: list[dict[str, Share]]) -> dict[str, Share] | None:
        """Its share of each node, or None if it must wait. Raises BadFlag if it never will have one."""
        flags = self._request.flags
        # An exclusive job has all the GPUs of its nodes, however many the site's have.
        is_exclusive, has_gpus = "exclusive" in allocation.flags, allocation.layout.history.run.gpus != "none"
        is_lenient = allocation.is_resized or (is_exclusive and not has_gpus)
        try:
            shares = place_step(flags, allocation.capacities, taken, is_lenient)
        except NoRoom as error:
            if is_exclusive and isinstance(error, TooFewGpus):
                raise UnsupportedFlag(
                    "a step with more GPUs than its job names; add --gpus-per-node to the job"
                ) from None
            if allocation.is_resized:
                raise UnsupportedFlag(
                    f"a step that is larger than its shrunk job ({error}); pass a larger --nodes"
                ) from None
            raise BadFlag(f"Unable to create step for job {allocation.job_id}: {error}") from None
        if shares is None:
            self._wait(allocation.job_id)
            return None
        self.held = {} if "overlap" in flags else shares
        if allocation.shape.are_gpus_lent:
            self.held = {host: Share(share.tasks, share.cpus) for host, share in self.held.items()}
        by_host = {allocation.layout.hosts[node]: node for node in allocation.nodes}
        return {by_host[host]: share for host, share in shares.items()}

    def _wait(self, job_id: int) -> None:
        flags, waited_s, layout = self._request.flags, time.monotonic() - self._asked_at, self._services.layout
        if "immediate" in flags and waited_s >= int(flags["immediate"] or 1):
            raise BadFlag(f"Unable to create step for job {job_id}: Requested nodes are busy")
        if not self._has_said_it_waits:
            self._has_said_it_waits = True
            self.call.complain(f"Job {job_id} step creation temporarily disabled, retrying (Requested nodes are busy)")
        if waited_s > _NOTED_WAIT_S and not self._has_noted_its_wait:
            self._has_noted_its_wait = True
            message = (
                f"`srun {self.name}` had to wait for CPUs or GPUs that an earlier step holds; "
                "if the two are meant to run together, give either of them --overlap"
            )
            layout.record(Remark(kind="launcher", message=message, job=layout.name))

    def plan(
        self, number: int, allocation: Allocation, shares: dict[str, Share], ranks: list[int], job: dict[str, str]
    ) -> list[tuple[Start, Sinks]]:
        """Its tasks, in order. `ranks` has the count that is expected on each node, and `job` the job's variables."""
        services, call, flags = self._services, self.call, self._request.flags
        cwd = posixpath.normpath(posixpath.join(call.request.cwd, flags.get("chdir", ".")))
        default, opened, planned = self._own_sinks(), dict[str, Sink](), []
        for each, node in sorted((each, node) for node, share in shares.items() for each in share.tasks):
            share = shares[node]
            gpus = bound_gpus(flags, share.gpus, len(share.tasks), share.tasks.index(each))
            own = allocation.task_variables(number, shares, node, each, gpus, call.caller.node)
            env = call.exported(flags.get("export", "ALL"), services.layout, node)
            env = env if env.get("SLURM_JOB_ID") == job["SLURM_JOB_ID"] else env | job
            if not share.gpus:
                env.pop("SLURM_GPUS_ON_NODE", None)
            kept = {name: env[name] for name in _KEPT_BY_PRESERVE_ENV if name in env and "preserve-env" in flags}
            env |= flag_variables(flags) | own | kept
            sinks = services.files.sinks(flags, job | env, cwd, default, opened)
            if (text := call.request.input) and flags.get("input", "all") == "all":
                name = f"input.{allocation.job_id}.{number}.{each}"
                env[task.INPUT] = services.spool.write(node, name, os.fsdecode(text))
            identity: Identity = (
                {"role": "launcher"} if self.is_launchers else _identity(allocation, ranks, shares, node, each)
            )
            start = services.spool.start_of(node, self._request.argv, identity, env)
            start.cwd, start.is_whole_env = cwd, True
            planned.append((start, labelled(sinks, each) if "label" in flags else sinks))
        return planned

    def _own_sinks(self) -> Sinks:
        """Where srun's own streams lead. Only what the script has redirected goes back to it."""
        call, request = self.call, self.call.request
        ends = dict(zip(("output", "error"), self._services.sinks_of(call.caller), strict=True))
        output = ends.get(request.streams[0]) or (lambda data: call.send("1", data))
        error = ends.get(request.streams[1]) or (lambda data: call.send("2", data))
        return output, output if request.is_merged else error

    def send_signal(self, number: int) -> None:
        self._signals.append(number)

    def terminate(self, first: int | None = signal.SIGTERM, patience_s: float = KILL_WAIT_S) -> None:
        """This signal, and SIGKILL if the tasks outlast Slurm's patience. What happens to srun no longer matters."""
        if not self._is_terminated:
            self._is_terminated, self._kill_at = True, time.monotonic() + patience_s
            self._signals += [first] if first else []

    def advance(self) -> None:
        """Passes signals on once every task runs, and ends srun once every task has ended."""
        if self.is_over:
            return
        self._follow_srun()
        if self.number is None:
            if self._signals or self._is_terminated or not self.call.is_open:
                self.end(1)
            return
        processes = [start.process for start in self.tasks if start.process]
        if len(processes) < len(self.tasks):
            return
        statuses = [process.exit.status or 0 for process in processes if process.exit]
        if len(statuses) == len(processes):
            self._conclude(statuses)
            return
        if any(statuses) and self._request.flags.get("kill-on-bad-exit", "0") != "0":
            self.terminate()
        if time.monotonic() > self._kill_at:
            self._signals, self._kill_at = [signal.SIGKILL], math.inf
        for number in self._signals:
            for process in processes:
                request = Signal(roots=[process.id], signal=signal.Signals(number).name)
                self._services.layout.connection.tell(process.node, request)
        self._signals.clear()

    def _follow_srun(self) -> None:
        call, flags, now = self.call, self._request.flags, time.monotonic()
        got, call.signals = call.signals, []
        for number in [] if self._is_terminated else got:
            if number in _FORCE_TERMINATION:
                call.complain("forcing job termination")
                self.terminate(signal.SIGKILL)
            elif (
                number != signal.SIGINT
                or self.number is None
                or flags.keys() & {"disable-status", "quit-on-interrupt"}
                or now < self._interrupt_aborts_until
            ):
                self.send_signal(number)
            else:
                call.complain("interrupt (one more within 1 sec to abort)")
                self._interrupt_aborts_until = now + _SECOND_INTERRUPT_S
        if not call.is_open:
            self.terminate(signal.SIGKILL)

    def _conclude(self, statuses: list[int]) -> None:
        if self._has_files:
            self._is_flushed = self._is_flushed or self._services.files.flush()
            if not self._is_flushed():
                return
        for number, (start, status) in enumerate(zip(self.tasks, statuses, strict=True)):
            if status:
                how = f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status)
                self.call.complain(f"error: {start.node}: task {number}: {how}")
        self.end(max(128 - status if status < 0 else status for status in statuses))

    def end(self, status: int) -> None:
        self.status, self.held = status, {}
        self.call.exit(status)


def _identity(allocation: Allocation, ranks: list[int], shares: dict[str, Share], node: str, number: int) -> Identity:
    """A node's only task may be a rank, or start several. Whatever joins a group is then that rank."""
    counts = [len(share.tasks) for share in shares.values()]
    if max(counts) == 1:
        is_everywhere = len(shares) == len(allocation.nodes)
        return {"role": "starter", "rank": sum(ranks[: allocation.nodes.index(node)]) if is_everywhere else number}
    world = sum(counts) if sum(counts) >= sum(ranks) and not allocation.layout.job.independent else None
    return {"role": "rank", "rank": number, "local_rank": shares[node].tasks.index(number), "world": world}
