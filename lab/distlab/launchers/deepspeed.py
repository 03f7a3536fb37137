"""The real `deepspeed` on each node. With `--no_ssh` it needs no pdsh, and every rank gets the job's variables."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.launchers.base import Launcher, Start, have_all_ended
from distlab.launchers.commands.base import as_flags, as_script
from distlab.launchers.commands.deepspeed import SHAPE_OPTIONS, DeepSpeedCommand
from distlab.launchers.commands.prefix import variables_on
from distlab.launchers.commands.reading import read_command, refuse_a_second_launcher
from distlab.protocol.requests import WriteText
from distlab.scenario.model.declarations import LauncherTraits


class DeepSpeedLauncher(Launcher):
    traits = LauncherTraits(
        world_size="from-launcher",
        shape_options=SHAPE_OPTIONS,
        means_torch=True,
        processes_per_node=2,
        check_job=refuse_a_second_launcher,
    )

    def launch(self) -> Iterator[Start]:
        layout, command = self.layout, self._command()
        ((host_file, hosts),) = self.plain_files().items()
        master = ["--master_addr", layout.master["MASTER_ADDR"], "--master_port", layout.master["MASTER_PORT"]]
        for node_rank, node in enumerate(layout.ranks):
            layout.connection.tell(node, WriteText(path=host_file, text=hosts))
            argv = command.fitted(host_file, "--no_ssh", "--node_rank", str(node_rank), *master)
            env = layout.shape_variables(node) | variables_on(node, command.variables, layout)
            yield Start(node, argv, {"role": "launcher"}, env)

    def _command(self) -> DeepSpeedCommand:
        job = self.layout.job
        typed = read_command(job.argv)
        words = typed.words if typed else as_script(job.argv)
        # It would put --local_rank straight after the program, as in `bash --local_rank=0 train.sh`.
        words = ["--no_local_rank", *words] if not typed and words[0] == "--no_python" else words
        options = as_flags(job.options, lambda name: name.replace("-", "_"))
        program = [self.layout.python, "-m", "deepspeed.launcher.runner"]
        return DeepSpeedCommand(program, [*options, *words], typed.variables if typed else None)

    def plain_files(self) -> dict[str, str]:
        return {f"/tmp/distlab-{self.layout.name}.hostfile": self.layout.host_list()}

    def is_finished(self, starts: list[Start]) -> bool:
        return have_all_ended(starts)
