"""One Slurm job, or one element of an array: its script, its steps and its state."""

from __future__ import annotations

import math
import posixpath
import signal
import time
from collections.abc import Callable
from typing import Literal

from distlab.history.batch_scripts import launch_of
from distlab.launchers.base import Start
from distlab.launchers.slurm.allocation import Allocation
from distlab.launchers.slurm.call import assigned_variables
from distlab.launchers.slurm.output_files import discard, file_path
from distlab.launchers.slurm.script import BatchScript
from distlab.launchers.slurm.step import KILL_WAIT_S, Services, Step
from distlab.launchers.slurm.submission import Submission
from distlab.protocol.codes import Identity
from distlab.protocol.events import BatchLaunch, BatchLaunchesStopped
from distlab.protocol.requests import Signal, Warn
from distlab.protocol.variables import expand_variables

State = Literal["PENDING", "RUNNING", "COMPLETED", "FAILED", "CANCELLED", "PREEMPTED"]


class BatchJob:
    def __init__(self, submission: Submission, index: int | None, parent: BatchJob | None, services: Services) -> None:
        """`parent` is the job from which it was submitted."""
        self.submission, self.index, self.parent, self._services = submission, index, parent, services
        self.id = submission.id
        """An array's element gets one of its own when it starts, unless it is the last."""
        self.state: State = "PENDING"
        self.reason = "None"
        self.restarts = 0
        self.allocation: Allocation | None = None
        self.script: Start | None = None
        self.steps: list[Step] = []
        self.status = 0
        """Negative for a signal."""
        self.ended: int | None = None
        self.output_paths: dict[str, str] = {}
        self.is_warned = False
        """A preemption's grace has begun, and the lab ends the job."""
        self._have_steps_had_sigterm = False
        self._launch = 0
        self._next_state: State | None = None
        self._kill_at = math.inf
        self._is_flushed: Callable[[], bool] | None = None

    @property
    def label(self) -> str:
        return str(self.id) if self.index is None else f"{self.submission.id}_{self.index}"

    @property
    def is_over(self) -> bool:
        return self.state not in ("PENDING", "RUNNING")

    @property
    def is_flushing(self) -> bool:
        """Its processes have ended, and their last lines are on the way to its output files."""
        return self._is_flushed is not None

    @property
    def starts(self) -> list[Start]:
        return [*filter(None, [self.script]), *(start for step in self.steps for start in step.tasks)]

    @property
    def folder(self) -> str:
        return posixpath.normpath(posixpath.join(self.submission.folder, self.submission.flags.get("chdir", ".")))

    def is_named(self, name: str) -> bool:
        """An array's id names all its elements."""
        return name in (self.label, str(self.id), str(self.submission.id))

    def descends_from(self, other: BatchJob) -> bool:
        parent = self.parent
        while parent and parent is not other:
            parent = parent.parent
        return parent is other

    def variables(self) -> dict[str, str]:
        assert self.allocation
        submission, layout = self.submission, self._services.layout
        own: dict[str, object] = {
            "SLURM_JOB_NAME": submission.name,
            "SLURM_SUBMIT_DIR": submission.folder,
            "SLURM_SUBMIT_HOST": layout.hosts[submission.call.caller.node if submission.call else layout.first_node],
        }
        if self.restarts:
            own["SLURM_RESTART_COUNT"] = self.restarts
        if array := submission.array:
            facts = {"ID": self.index, "MIN": array.indexes[0], "MAX": array.indexes[-1], "STEP": array.step}
            own |= {f"SLURM_ARRAY_TASK_{name}": value for name, value in facts.items()}
            own |= {"SLURM_ARRAY_JOB_ID": submission.id, "SLURM_ARRAY_TASK_COUNT": len(array.indexes)}
        return self.allocation.job_variables() | {name: str(value) for name, value in own.items()}

    def begin(self, nodes: list[str]) -> Allocation:
        submission = self.submission
        self.state, self.reason = "RUNNING", "None"
        self.allocation = allocation = Allocation(
            self._services.layout, self.id, submission.flags, nodes, submission.shape, submission.is_resized
        )
        if submission.script:
            self._start_script(submission.script, allocation)
        return allocation

    def _start_script(self, script: BatchScript, allocation: Allocation) -> None:
        services, call, flags, node = self._services, self.submission.call, allocation.flags, allocation.nodes[0]
        export = flags.get("export", "ALL")
        env = call.exported(export, services.layout, node) if call else assigned_variables(export)
        env |= {name: expand_variables(x, services.layout.environment(node)) for name, x in script.variables.items()}
        env |= self.variables() | allocation.script_variables() | {"DISTLAB_BATCH_SCRIPT": str(script.path)}
        files = {"output": "slurm-%j.out" if self.index is None else "slurm-%A_%a.out"} | flags
        # The submitter's step is in the variables, and is no part of the file's name.
        naming = {name: value for name, value in env.items() if name != "SLURM_STEP_ID"}
        sinks = services.files.sinks(files, naming, self.folder, (discard, discard), {})
        patterns = {"output": files["output"], "error": files.get("error", files["output"])}
        self.output_paths = {name: file_path(pattern, naming, self.folder) for name, pattern in patterns.items()}
        self._launch = self._record_launch(None, call.caller.id if call else None)
        # Slurm runs a copy too, so `$0` is of no more use here than there.
        copy = services.spool.write(node, f"job{self.id:05}/slurm_script", script.text)
        identity: Identity = {"role": "starter", "rank": 0, "is_script": True, "step": self._launch}
        self.script = services.spool.start_of(node, [*script.interpreter, copy, *script.arguments], identity, env)
        self.script.cwd, self.script.is_whole_env = self.folder, call is not None
        services.start(self.script, sinks)

    def _record_launch(self, step: int | None, caller: str | None) -> int:
        layout = self._services.layout
        launch = next(self._services.launches)
        if caller and not launch:
            launch = next(self._services.launches)  # Launch 0 is the scenario's own command.
        layout.record(BatchLaunch(job=layout.name, batch_job=self.label, launch=launch, step=step, caller=caller))
        return launch

    def advance(self) -> None:
        script = self.script and self.script.process
        has_script_ended = bool(script and script.exit)
        for step in self.steps:
            if has_script_ended and not self.is_warned:
                # The allocation ends with its script, and takes every step with it.
                step.terminate(signal.SIGKILL)
            elif has_script_ended:
                # Slurm sends this first, and the steps have the rest of the grace to act on it.
                step.terminate(None if self._have_steps_had_sigterm else signal.SIGTERM, math.inf)
            step.advance()
        for step in (each for each in self.steps if each.number is None and not each.is_over):
            self._admit(step)
        if script and time.monotonic() > self._kill_at:
            self._kill_at = math.inf
            self.signal_script(signal.SIGKILL, with_children=True)
        has_ended = has_script_ended if self.submission.script else bool(self.steps)
        if has_ended and all(step.is_over for step in self.steps) and not self.is_warned:
            self._is_flushed = self._is_flushed or self._services.files.flush()
            if self._is_flushed():
                self.status = (script.exit.status if script and script.exit else self.steps[0].status) or 0
                self.settle(self._next_state or ("FAILED" if self.status else "COMPLETED"))

    def _admit(self, step: Step) -> None:
        assert self.allocation
        number, planned = sum(each.number is not None for each in self.steps), None
        with step.call.reporting_errors():
            if (shares := step.place(self.allocation, [each.held for each in self.steps if each.held])) is None:
                return
            planned = step.plan(number, self.allocation, shares, self.submission.ranks, self.variables())
        if planned is None:
            step.end(1)
            return
        caller, history = step.call.caller, self._services.layout.history
        step.number = number
        step.launch = launch_of(history, caller) if step.is_launchers else self._record_launch(number, caller.id)
        for start, sinks in planned:
            start.identity["step"] = step.launch
            step.tasks.append(start)
            self._services.start(start, sinks)

    def settle(self, state: State) -> None:
        """All its processes have ended, or it never began."""
        for step in (each for each in self.steps if not each.is_over):
            step.end(1)
        self.state, self.ended = state, int(time.time())
        self._next_state, self._kill_at, self._is_flushed, self.is_warned = None, math.inf, None, False
        if state == "PENDING":
            self.restarts += 1
            self.allocation = self.ended = None
            self.steps, self.status = [], 0

    def warn(self, have_steps_had_sigterm: bool) -> None:
        self.is_warned, self._have_steps_had_sigterm = True, have_steps_had_sigterm

    def stop(self, then: Literal["CANCELLED", "PENDING"]) -> None:
        """SIGTERM to all that it runs, and SIGKILL if that outlasts Slurm's patience."""
        if self.state != "RUNNING":
            if self.is_over == (then == "PENDING"):
                self.settle(then)
            return
        if self._next_state is None:
            self._excuse([self._launch] * bool(self.script) + [each.launch for each in self.steps if each.is_running])
            # A script that is about to start has no handler to wait for.
            self._kill_at = time.monotonic() + (KILL_WAIT_S if self.script and self.script.process else 0)
            for step in self.steps:
                step.terminate()
            self.signal_script(signal.SIGTERM, with_children=True)
        self._next_state = "CANCELLED" if self._next_state == "CANCELLED" else then

    def cancel_step(self, step: Step) -> None:
        self._excuse([step.launch])
        step.terminate(signal.SIGKILL)

    def _excuse(self, launches: list[int]) -> None:
        layout = self._services.layout
        layout.record(BatchLaunchesStopped(job=layout.name, launches=launches))

    def signal_script(self, number: int, with_children: bool) -> None:
        if self.script and (process := self.script.process):
            name, connection = signal.Signals(number).name, self._services.layout.connection
            if with_children:
                connection.tell(process.node, Signal(roots=[process.id], signal=name))
            else:
                connection.tell(process.node, Warn(signal=name, processes=[process.id], if_caught=[]))
