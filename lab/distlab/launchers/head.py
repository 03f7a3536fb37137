"""The command once, on the first node, from which it reaches the others through `ssh` or `sbatch`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distlab.base.errors import ScenarioError
from distlab.history.roster import Process
from distlab.launchers.base import PlainStart, Start, Wait, have_all_ended
from distlab.launchers.commands.deepspeed import DeepSpeedCommand
from distlab.launchers.commands.files import NamedFiles
from distlab.launchers.commands.mpi import MpiCommand
from distlab.launchers.commands.own_hosts import with_lab_hosts
from distlab.launchers.commands.prefix import variables_on
from distlab.launchers.commands.reading import launcher_for, read_command, settings_from_commands
from distlab.launchers.mpi_settings import mpi_settings
from distlab.launchers.slurm.controller import WithSlurm
from distlab.protocol import ssh
from distlab.protocol.events import Listened
from distlab.protocol.requests import WriteText
from distlab.scenario.model.declarations import LauncherTraits
from distlab.scenario.model.scenario import Job


def _traits_for(job: Job) -> LauncherTraits:
    """The lab can resize a command that it has taken apart, and cannot tell what a script would make of that."""
    command = read_command(job.argv)
    if isinstance(command, DeepSpeedCommand):
        return replace(HeadLauncher.traits, fixes_shape=False, means_torch=True, processes_per_node=2)
    return replace(HeadLauncher.traits, fixes_shape=not isinstance(command, MpiCommand) or command.has_several_programs)


class HeadLauncher(WithSlurm):
    traits = LauncherTraits(
        world_size="from-launcher",
        fixes_shape=True,
        needs_lab=True,
        for_job=_traits_for,
        launcher_for=launcher_for,
        derive_settings=settings_from_commands,
    )

    def launch(self) -> Iterator[Start | Wait]:
        layout, argv = self.layout, self.command()
        typed = read_command(layout.job.argv)
        slots = 1 if isinstance(typed, MpiCommand) and typed.torchrun else None
        for path, text in (
            (self._host_file, layout.host_list(slots=slots)),
            (self._host_file + ssh.FOR_MPICH, layout.host_list(":", slots)),
        ):
            for node in layout.ranks:
                layout.connection.tell(node, WriteText(path=path, text=text))
        env = {"HOSTFILE": self._host_file, ssh.FIRST_RANK: ""} | (self.forwarded_variables() or {})
        # Others would reach the first node alone, and could set its ranks apart where a real cluster would not.
        env |= {name: value for name, value in layout.shape_variables(layout.first_node).items() if name in str(argv)}
        if isinstance(typed, MpiCommand | DeepSpeedCommand):
            env |= variables_on(layout.first_node, typed.variables, layout)
        elif argv == layout.job.argv and not typed:
            self.spool.install()
            env |= self.login_variables(layout.first_node)
        yield Start(layout.first_node, argv, {"role": "launcher"}, env)

    @property
    def _host_file(self) -> str:
        return f"{ssh.HOST_FILES}/{self.layout.name}"

    def command(self) -> list[str]:
        typed = read_command(self.layout.job.argv)
        return self._fitted(typed) if isinstance(typed, MpiCommand | DeepSpeedCommand) else self.layout.job.argv

    def _fitted(self, typed: MpiCommand | DeepSpeedCommand) -> list[str]:
        layout, own = self.layout, []
        # A variant may run after the host file has changed.
        with suppress(ScenarioError):
            own = list(typed.asked_shape(NamedFiles(Path(layout.scenario.project), layout.history.run.home)).hosts)
        if isinstance(typed, MpiCommand):
            argv = typed.fitted(layout.world, len(layout.ranks))
        else:
            argv = typed.fitted(self._host_file)
        return with_lab_hosts(argv, own, [layout.hosts[node] for node in layout.ranks])

    def node_variables(self) -> dict[str, str]:
        """An `mpirun` that names no hosts gets the job's nodes, as it does in an allocation."""
        hosts = dict.fromkeys(("OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"), self._host_file)
        hosts["HYDRA_HOST_FILE"] = self._host_file + ssh.FOR_MPICH
        return {"PDSH_RCMD_TYPE": "ssh"} | hosts | mpi_settings(self.layout.history.run.watched)

    def plain_starts(self) -> Iterator[PlainStart]:
        raise ScenarioError(
            f"job {self.layout.name} starts its ranks through ssh, which only the lab's own nodes have; "
            "export what one rank runs, with --launcher torchrun, deepspeed or accelerate"
        )

    def is_finished(self, starts: list[Start]) -> bool:
        """A command may end as soon as it has started its ranks, as with `ssh node1 'nohup python train.py &'`."""
        if not have_all_ended(starts) or not self.queue.is_idle:
            return False
        if self.is_failing(starts):
            return True
        ranks = self.layout.history.ranks_of(self.layout.name)
        return all(each.exit for each in (*ranks, *self._possible_starters(ranks)))

    def _possible_starters(self, ranks: list[Process]) -> list[Process]:
        """What may yet start the ranks that a node lacks. Once some have run, a server is taken to be left behind."""
        history, found = self.layout.history, Counter(each.node for each in ranks)
        short = {node for node, planned in self.layout.ranks.items() if found[node] < len(planned)}
        processes = history.roster.processes
        servers = {x for each in history.of(Listened) for x in processes[each.process].lineage()} if ranks else set()
        return [x for x in processes.values() if x.job == self.layout.name and x.node in short and x not in servers]
