"""The real `mpirun`, with the cluster's hosts and size filled in."""

from __future__ import annotations

from distlab.launchers.commands.base import as_flags
from distlab.launchers.commands.mpi import SHAPE_OPTIONS, MpiCommand
from distlab.launchers.commands.reading import read_command, refuse_a_second_launcher
from distlab.launchers.head import HeadLauncher
from distlab.scenario.model.declarations import LauncherTraits


class MpirunLauncher(HeadLauncher):
    traits = LauncherTraits(
        world_size="from-launcher", needs_lab=True, shape_options=SHAPE_OPTIONS, check_job=refuse_a_second_launcher
    )

    def command(self) -> list[str]:
        job = self.layout.job
        if typed := read_command(job.argv):
            return self._fitted(MpiCommand(typed.program, [*as_flags(job.options), *typed.words]))
        argv = ["python", *job.argv] if job.argv[0].endswith(".py") else job.argv
        return ["mpirun", "-n", str(self.layout.world), *as_flags(job.options), *argv]

    def forwarded_variables(self) -> dict[str, str] | None:
        """A command that the user typed forwards what it says, and no more."""
        return None if read_command(self.layout.job.argv) else self.layout.master
