"""A batch script on the first node, whose calls of `srun` start the ranks."""

from __future__ import annotations

import itertools
import posixpath
import re
import signal
from collections import Counter
from collections.abc import Iterator, Mapping

from distlab.base.errors import ScenarioError
from distlab.cluster.tunnel import Tunnel
from distlab.history.batch_scripts import is_handled
from distlab.history.roster import Process
from distlab.launchers.base import Launcher, Layout, PlainStart, PreemptionPolicy, Start, Wait
from distlab.launchers.slurm.allocation import PROBES, Allocation, as_text
from distlab.launchers.slurm.output_files import OutputFiles, Sinks, discard
from distlab.launchers.slurm.shape import gpus_by_node, granted_flags, granted_shape, script_of, settings_from_scripts
from distlab.launchers.slurm.srun import SrunCall
from distlab.probe.slurm import frames, task
from distlab.protocol.reports import OutputFilesTunnel, SrunTunnel
from distlab.scenario.model.declarations import LauncherTraits
from distlab.scenario.model.faults import read_signal
from distlab.scenario.model.problems import Problem
from distlab.scenario.preempted import preemptions_of

_DEFAULT_WARNING_S = 60
_NO_NVIDIA_SMI = re.compile(r"nvidia-smi: (command )?not found")


class SbatchLauncher(Launcher):
    traits = LauncherTraits(
        world_size="from-launcher",
        fixes_shape=True,
        task_launcher="slurm",
        shape_options=("nodes", "ntasks", "ntasks-per-node"),
        gpus_by_node=gpus_by_node,
        derive_settings=settings_from_scripts,
    )
    probes = PROBES

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._script = script = script_of(layout.job, layout.scenario.project, layout.history.run.home)
        shape = granted_shape(script, [len(ranks) for ranks in layout.ranks.values()])
        gpus = shape.gpus if any(shape.gpus) else [layout.gpus.get(node, 0) for node in layout.ranks]
        name = script.flags.get("job-name", script.path.name)
        self._allocation = Allocation(layout, name, shape.tasks, gpus, granted_flags(script, shape))
        self._files = OutputFiles()
        self._batch: tuple[Start, Sinks] | None = None
        self._calls: list[SrunCall] = []
        self._call_numbers = itertools.count()
        self._is_warned = self._have_ranks_had_sigterm = False
        if preemptions_of(layout.scenario, layout.name):
            self.preemption_policy()

    def launch(self) -> Iterator[Start | Wait]:
        allocation, script, node = self._allocation, self._script, self.layout.first_node
        allocation.install("scontrol", "srun")
        yield Start(
            node, allocation.command("output_writer"), {"role": "launcher"}, is_command=False, may_be_warm=False
        )
        yield Wait("the allocation", lambda: self._files.writer is not None)
        env = self._variables(node)
        cwd = posixpath.normpath(posixpath.join(self.layout.scenario.project, script.flags.get("chdir", ".")))
        default_output = "slurm-%A_%a.out" if "array" in script.flags else "slurm-%j.out"
        sinks = self._files.sinks({"output": default_output} | script.flags, env, cwd, (discard, discard), {})
        if sinks[0] is not sinks[1]:
            env[task.SPLIT] = "1"
        # Slurm runs a copy too, so `$0` is of no more use here than there.
        argv = [*script.interpreter, allocation.write(node, "slurm_script", script.text), *script.arguments]
        start = allocation.start_of(node, argv, {"role": "starter", "rank": 0, "is_script": True}, env)
        start.cwd = cwd
        self._batch = start, sinks
        yield start

    def plain_starts(self) -> Iterator[PlainStart]:
        raise ScenarioError(
            f"job {self.layout.name} is a batch script, and its srun is the lab's; "
            "export the command that srun runs, with --launcher slurm"
        )

    def _variables(self, node: str) -> dict[str, str]:
        allocation, flags = self._allocation, self._allocation.flags
        own: dict[str, object] = {"SLURM_NODEID": 0, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_GTIDS": 0}
        own |= {"ENVIRONMENT": "BATCH", "HOSTNAME": node, "DISTLAB_BATCH_SCRIPT": self._script.path}
        if flags.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
            own["SLURM_NTASKS"] = own["SLURM_NPROCS"] = sum(allocation.tasks.values())
        if gpus := allocation.gpu_list(node):
            own["SLURM_JOB_GPUS"] = gpus
        if "array" in flags:
            first = int(re.split(r"\D", flags["array"])[0])
            own |= {f"SLURM_ARRAY_TASK_{name}": first for name in ("ID", "MIN", "MAX")}
            own |= {"SLURM_ARRAY_JOB_ID": allocation.job_id, "SLURM_ARRAY_TASK_COUNT": 1, "SLURM_ARRAY_TASK_STEP": 1}
        exported = dict(each.split("=", 1) for each in flags.get("export", "").split(",") if "=" in each[1:])
        return exported | allocation.job_variables() | allocation.node_variables(node) | as_text(own)

    def on_tunnel(self, tunnel: Tunnel) -> bool:
        if isinstance(tunnel.opening, OutputFilesTunnel):
            self._files.writer = tunnel
        elif isinstance(tunnel.opening, SrunTunnel):
            caller = self.layout.history.roster.processes[tunnel.opening.process]
            self._calls.append(
                SrunCall(
                    tunnel, tunnel.opening.size, self._allocation, self._files, self._sinks_of(caller), self._admit
                )
            )
        return isinstance(tunnel.opening, OutputFilesTunnel | SrunTunnel)

    def _admit(self) -> tuple[int, Mapping[str, int]]:
        starts = [start for call in self._calls for start, _ in call.tasks]
        return next(self._call_numbers), Counter(each.node for each in starts if not _has_exited(each))

    def _sinks_of(self, process: Process) -> Sinks:
        root = process.lineage()[-1]
        known = [*([self._batch] if self._batch else []), *(each for call in self._calls[::-1] for each in call.tasks)]
        return next((sinks for start, sinks in known if start.process is root), (discard, discard))

    def on_output(self, process: Process, lines: list[str]) -> None:
        if self.layout.history.run.gpus == "none" and self._files.writer and any(map(_NO_NVIDIA_SMI.search, lines)):
            self._files.writer.send(frames.pack("gpu-wanted:nvidia-smi"))

    def on_bytes(self, process: Process, data: bytes, is_error: bool) -> None:
        self._sinks_of(process)[is_error](data)

    def preemption_policy(self) -> PreemptionPolicy:
        flags = self._script.flags
        policy = PreemptionPolicy(requeues=flags.get("requeue") != "no")
        if "signal" not in flags:
            return policy
        target, _, rest = flags["signal"].rpartition(":")
        name, _, seconds = rest.partition("@")
        try:
            name = read_signal(name)
        except Problem as problem:
            raise ScenarioError(f"{self._script.path.name}: --signal: {problem.message}") from None
        return PreemptionPolicy(name, float(seconds or _DEFAULT_WARNING_S), "B" in target.upper(), policy.requeues)

    def on_warning(self, have_ranks_had_sigterm: bool) -> None:
        self._is_warned, self._have_ranks_had_sigterm = True, have_ranks_had_sigterm

    def on_tick(self) -> None:
        has_ended = self._batch is not None and _has_exited(self._batch[0])
        for call in self._calls:
            if has_ended and not call.is_over and not self._is_warned:
                # The allocation ends with its script, and takes every step with it.
                call.kill()
            elif has_ended and not self._have_ranks_had_sigterm:
                # Slurm sends this first, and the steps have the rest of the grace to act on it.
                call.send_signal(signal.SIGTERM)
            call.advance()
        self._have_ranks_had_sigterm |= has_ended
        if has_ended and all(call.is_over for call in self._calls):
            self._files.close()

    def is_finished(self, starts: list[Start]) -> bool:
        return self._batch is not None and all(map(_has_exited, starts))

    def is_failing(self, starts: list[Start]) -> bool:
        history = self.layout.history
        processes = [start.process for start in starts if start.process]
        return any(history.has_failed(each) and not is_handled(history, each) for each in processes)


def _has_exited(start: Start) -> bool:
    return bool(start.process and start.process.exit)
