"""The lab's side of one call of `srun`: a step, from its request to its exit status."""

from __future__ import annotations

import marshal
import os
import posixpath
import signal
from collections.abc import Callable, Mapping

from distlab.cluster.environment import with_probe
from distlab.cluster.tunnel import Tunnel
from distlab.launchers.base import Start
from distlab.launchers.slurm.allocation import Allocation, flag_variables
from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag, parse_flags
from distlab.launchers.slurm.output_files import OutputFiles, Sink, Sinks
from distlab.launchers.slurm.placement import bound_gpus, place_tasks
from distlab.probe.slurm import frames, task
from distlab.protocol.codes import Identity
from distlab.protocol.requests import Signal

# srun takes these from the job's variables unless it is given the flag.
_INHERITED = {
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "gpu-bind": "SLURM_GPU_BIND",
    "distribution": "SLURM_DISTRIBUTION",
}


class SrunCall:
    def __init__(
        self,
        tunnel: Tunnel,
        size: int,
        allocation: Allocation,
        files: OutputFiles,
        callers_sinks: Sinks,
        admit: Callable[[], tuple[int, Mapping[str, int]]],
    ) -> None:
        """`admit` gives the step its number, from 0, and says how many tasks run on each node."""
        self._tunnel = tunnel
        self._size = size
        self._allocation = allocation
        self._files = files
        self._callers_sinks = callers_sinks
        self._admit = admit
        self._request: bytearray | None = bytearray()
        self._flags: Flags = {}
        self._signals: list[int] = []
        self.tasks: list[tuple[Start, Sinks]] = []
        """In the order of their numbers."""
        self.is_over = False
        tunnel.on_data = self._on_data
        tunnel.on_close = self.kill

    def _on_data(self, data: bytes) -> None:
        """First comes the call, and then a byte for each signal that srun gets."""
        if self._request is None:
            self._signals += data
            return
        self._request += data
        if len(self._request) >= (size := self._size):
            call, self._signals = self._request[:size], list(self._request[size:])
            self._request = None
            try:
                self._begin(frames.SrunRequest(**marshal.loads(call)))
            except BadFlag as error:
                self._send("2", os.fsencode(f"srun: error: {error}\n"))
                self._end("exit", b"1")
            except UnsupportedFlag as error:
                self._end("unsupported", os.fsencode(str(error)))

    def _begin(self, call: frames.SrunRequest) -> None:
        allocation, layout = self._allocation, self._allocation.layout
        own_flags, argv = parse_flags("srun", call.words)
        if not argv:
            raise BadFlag("No command given to execute")
        if ":" in argv:
            raise UnsupportedFlag("heterogeneous jobs (`srun ... :`)")
        inherited = [f"--{flag}={call.env[name]}" for flag, name in _INHERITED.items() if call.env.get(name)]
        flags = self._flags = parse_flags("srun", inherited)[0] | own_flags
        number, busy = self._admit()
        by_host = {layout.hosts[node]: node for node in allocation.nodes}
        allocated = {host: allocation.tasks[node] for host, node in by_host.items()}
        placed = place_tasks(flags, allocated, {host: busy.get(node, 0) for host, node in by_host.items()})
        tasks = {by_host[host]: numbers for host, numbers in placed.items()}
        cwd = posixpath.normpath(posixpath.join(call.cwd, flags.get("chdir", ".")))
        default, opened = self._own_sinks(call), dict[str, Sink]()
        planned = []
        for each, node in sorted((each, node) for node, numbers in tasks.items() for each in numbers):
            own = allocation.task_variables(number, tasks, node, each, self._tunnel.node)
            if allocation.has_gpus and allocation.gpus[node]:
                gpus = bound_gpus(flags, allocation.gpus[node], len(tasks[node]), tasks[node].index(each))
                own["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
            env = self._exported(call.env, node) | flag_variables(own_flags) | own
            sinks = self._files.sinks(flags, allocation.job_variables() | env, cwd, default, opened)
            if sinks[0] is not sinks[1]:
                env[task.SPLIT] = "1"
            if call.input:
                env[task.INPUT] = allocation.write(node, f"input.{number}.{each}", os.fsdecode(call.input))
            identity = self._identity(tasks, node, each)
            identity["step"] = number + 1
            start = allocation.start_of(node, argv, identity, env)
            start.cwd, start.is_whole_env = cwd, True
            planned.append((start, _labelled(sinks, each, flags)))
        self.tasks = planned
        for start, _ in planned:
            layout.start(start)

    def _identity(self, tasks: dict[str, list[int]], node: str, number: int) -> Identity:
        """A node's only task may be a rank, or start several. Whatever joins a group is then that rank."""
        layout = self._allocation.layout
        if max(map(len, tasks.values())) == 1:
            return {"role": "starter", "rank": layout.ranks[node][0] if len(tasks) == len(layout.ranks) else number}
        total = sum(map(len, tasks.values()))
        world = total if total >= layout.world and not layout.job.independent else None
        return {"role": "rank", "rank": number, "local_rank": tasks[node].index(number), "world": world}

    def _exported(self, callers: dict[str, str], node: str) -> dict[str, str]:
        """srun's own variables as `--export` says, with those by which the lab sets up a node swapped."""
        environment = self._allocation.layout.environment
        here, there = environment(self._tunnel.node), environment(node)
        entries = [each.partition("=") for each in self._flags.get("export", "ALL").split(",")]
        names = {name for name, _, _ in entries}
        changed = {name: value for name, value in callers.items() if here.get(name) != value}
        if "ALL" in map(str.upper, names):
            variables = {name: there[name] for name in there if name in callers or name not in here} | changed
        else:
            variables = there | {name: changed[name] for name in changed if name in names or name.startswith("SLURM")}
        variables |= {name: value for name, equals, value in entries if equals}
        # A script that clears its variables must not switch the lab off.
        return with_probe(variables | {name: value for name, value in there.items() if name.startswith("DISTLAB_")})

    def _own_sinks(self, call: frames.SrunRequest) -> Sinks:
        """Where srun's own streams lead. Only what the script has redirected goes back to it."""
        ends = dict(zip(("output", "error"), self._callers_sinks, strict=True))
        output = ends.get(call.streams[0]) or (lambda data: self._send("1", data))
        error = ends.get(call.streams[1]) or (lambda data: self._send("2", data))
        return output, output if call.is_merged else error

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        self._signals.append(number)

    def advance(self) -> None:
        """Passes signals on once every task runs, and ends srun once every task has ended."""
        processes = [start.process for start, _ in self.tasks if start.process]
        if self.is_over or len(processes) < len(self.tasks):
            return
        if not processes:
            self.is_over = not self._tunnel.is_open
            return
        statuses = [process.exit.status or 0 for process in processes if process.exit]
        if len(statuses) == len(processes):
            for number, (process, status) in enumerate(zip(processes, statuses, strict=True)):
                if status:
                    how = f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status)
                    self._send("2", f"srun: error: {process.node}: task {number}: {how}\n".encode())
            self._end("exit", b"%d" % max(128 - status if status < 0 else status for status in statuses))
            return
        if any(statuses) and self._flags.get("kill-on-bad-exit", "0") != "0":
            self.kill()
        connection = self._allocation.layout.connection
        for number in self._signals:
            for process in processes:
                connection.tell(process.node, Signal(roots=[process.id], signal=signal.Signals(number).name))
        self._signals.clear()

    def _send(self, label: str, data: bytes) -> None:
        if self._tunnel.is_open:
            self._tunnel.send(frames.pack(label, data))

    def _end(self, label: str, data: bytes) -> None:
        self._send(label, data)
        self._tunnel.close()
        self.is_over = True


def _labelled(sinks: Sinks, number: int, flags: Flags) -> Sinks:
    """`--label` puts the task's number before each line."""
    if "label" not in flags:
        return sinks

    def labelling(sink: Sink) -> Sink:
        return lambda data: sink(b"".join(b"%d: %s" % (number, line) for line in data.splitlines(keepends=True)))

    output = labelling(sinks[0])
    return output, output if sinks[0] is sinks[1] else labelling(sinks[1])
