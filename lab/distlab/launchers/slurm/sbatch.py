"""A batch script on the first node, whose calls of `srun` start the ranks."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.base.errors import ScenarioError
from distlab.launchers.base import Layout, PlainStart, Start, Wait, have_all_ended
from distlab.launchers.mpi_settings import mpi_settings
from distlab.launchers.slurm.controller import WithSlurm
from distlab.launchers.slurm.flags import BadFlag
from distlab.launchers.slurm.shape import (
    Shape,
    gpus_by_node,
    granted_flags,
    granted_shape,
    is_resized,
    script_of,
    settings_from_scripts,
)
from distlab.launchers.slurm.submission import Submission
from distlab.protocol.events import Remark
from distlab.scenario.model.declarations import LauncherTraits
from distlab.scenario.preempted import preemptions_of

# They run one after another, so a whole sweep would outlast the timeout.
_ELEMENTS_TO_TRY = 3


class SbatchLauncher(WithSlurm):
    traits = LauncherTraits(
        world_size="from-launcher",
        fixes_shape=True,
        task_launcher="slurm",
        shape_options=("nodes", "ntasks", "ntasks-per-node"),
        gpus_by_node=gpus_by_node,
        derive_settings=settings_from_scripts,
    )

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        script = script_of(layout.job, layout.scenario.project, layout.history.run.home)
        ranks = [len(each) for each in layout.ranks.values()]
        shape = granted_shape(script, ranks)
        flags, resized = granted_flags(script, shape), is_resized(script, shape)
        if not any(shape.gpus):
            shape = Shape(shape.tasks, [layout.gpus.get(node, 0) for node in layout.ranks], are_gpus_lent=True)
        self._most_elements = None if "array" in script.given else _ELEMENTS_TO_TRY
        try:
            self._submission = Submission(script, flags, shape, ranks, layout.scenario.project, is_resized=resized)
            if preemptions_of(layout.scenario, layout.name):
                self._submission.preemption_policy()
        except BadFlag as error:
            raise ScenarioError(f"{script.path.name}: {error}") from None

    def launch(self) -> Iterator[Start | Wait]:
        self.spool.install()
        jobs = self.queue.submit(self._submission, self._most_elements)
        for message in [] if self.layout.restarts else self._what_is_left_out():
            self.layout.record(Remark(kind="launcher", message=message, job=self.layout.name))
        for job in jobs:
            job.restarts = self.layout.restarts
        yield Wait("the allocation", lambda: jobs[0].state != "PENDING")

    def _what_is_left_out(self) -> Iterator[str]:
        submission, most = self._submission, self._most_elements
        if "nodes" not in submission.flags and len(self.layout.ranks) == 1:
            yield "the script has no --nodes and ran on one node, so nothing between nodes was tested; pass --nodes 2"
        if submission.array and most and len(indexes := submission.array.indexes) > most:
            yield (
                f"only the first {most} of the array's {len(indexes)} elements ran; name those that you want in the "
                f"command, as in `sbatch --array={indexes[most]},{indexes[-1]} SCRIPT`"
            )

    def node_variables(self) -> dict[str, str]:
        return mpi_settings(self.layout.history.run.watched)

    def plain_starts(self) -> Iterator[PlainStart]:
        raise ScenarioError(
            f"job {self.layout.name} is a batch script, and its srun is the lab's; "
            "export the command that srun runs, with --launcher slurm"
        )

    def is_finished(self, starts: list[Start]) -> bool:
        return self.queue.is_idle and have_all_ended(starts)
