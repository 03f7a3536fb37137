"""The real `accelerate launch` on each node."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from distlab.launchers.base import Launcher, Start, have_all_ended
from distlab.launchers.commands.accelerate import SHAPE_OPTIONS, AccelerateCommand
from distlab.launchers.commands.base import as_flags, as_script
from distlab.launchers.commands.files import NamedFiles
from distlab.launchers.commands.prefix import variables_on
from distlab.launchers.commands.reading import read_command, refuse_a_second_launcher
from distlab.scenario.model.declarations import LauncherTraits
from distlab.scenario.model.problems import Problem
from distlab.scenario.model.scenario import Job

# Each of these starts several ranks by itself, and `--multi_gpu` would switch it off.
_STRATEGIES = {"use-deepspeed": "DEEPSPEED", "use-fsdp": "FSDP", "use-megatron-lm": "MEGATRON_LM"}


def _check_job(job: Job) -> None:
    refuse_a_second_launcher(job)
    if isinstance(job.ranks_per_node, list) and len(set(job.ranks_per_node)) > 1:
        raise Problem("accelerate starts the same number of ranks on every node", "ranks_per_node")


class AccelerateLauncher(Launcher):
    traits = LauncherTraits(
        world_size="from-launcher",
        shape_options=SHAPE_OPTIONS,
        means_torch=True,
        processes_per_node=1,
        check_job=_check_job,
    )

    def launch(self) -> Iterator[Start]:
        layout, command = self.layout, self._command()
        flags = {
            "num_machines": len(layout.ranks),
            "num_processes": layout.world,
            "main_process_ip": layout.master["MASTER_ADDR"],
            "main_process_port": layout.master["MASTER_PORT"],
            "gpu_ids": "all",
        } | self._strategy_flags(command)
        own = command.words_without((*SHAPE_OPTIONS, "cpu", "deepspeed-multinode-launcher"))
        # `--cpu` would start one process on each node. Without this, ranks that find no GPU each train alone.
        is_on_cpu = command.has("cpu") or not any(layout.gpus.values())
        for node_rank, node in enumerate(layout.ranks):
            argv = [*command.program, *as_flags(flags | {"machine_rank": node_rank}), *own, *command.rest]
            env = {name: value for name, value in layout.shape_variables(node).items() if name in str(argv)}
            env |= variables_on(node, command.variables, layout)
            env |= {"ACCELERATE_USE_CPU": "true"} if is_on_cpu else {}
            # With one rank in all, it starts no torchrun, and stands for that rank itself.
            yield Start(node, argv, {"role": "launcher"} if layout.world > 1 else {"role": "starter", "rank": 0}, env)

    def is_finished(self, starts: list[Start]) -> bool:
        return have_all_ended(starts)

    def _command(self) -> AccelerateCommand:
        job = self.layout.job
        typed = read_command(job.argv)
        words = typed.words if typed else as_script(job.argv)
        program = [self.layout.python, "-m", "accelerate.commands.launch"]
        options = as_flags(job.options, lambda name: name.replace("-", "_"))
        return AccelerateCommand(program, [*options, *words], typed.variables if typed else None)

    def _strategy_flags(self, command: AccelerateCommand) -> dict[str, object]:
        strategy = next((name for flag, name in _STRATEGIES.items() if command.has(flag)), None)
        files = NamedFiles(Path(self.layout.scenario.project), self.layout.history.run.home)
        strategy = strategy or command.config(files).strategy
        if strategy == "DEEPSPEED":
            return {"deepspeed_multinode_launcher": "standard"}
        return {"multi_gpu": strategy not in _STRATEGIES.values() and self.layout.world > 1}
