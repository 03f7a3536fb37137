"""Why the torchruns that a job started itself did not meet as they should."""

from __future__ import annotations

import re
from collections import defaultdict

from distlab.base.words import counted
from distlab.checks.failure.failed_job import FailedJob
from distlab.history.batch_scripts import is_script, launch_of
from distlab.history.result import Finding
from distlab.history.roster import Process
from distlab.protocol.events import FaultFired, LoggedIn, Rendezvous

_NODE_RANK = re.compile(r"--(?:node|machine)[-_]rank[= ](\d+)")
_NODES = re.compile(r"--(?:nnodes|num[-_]machines)[= ](\d+)")


def explain_waiting_launchers(failed: FailedJob, finding: Finding) -> None:
    """Gives a `hang` or a `timeout` the mistake in the launch, if the launchers' own flags show one."""
    history = failed.history
    if failed.first or failed.scenario.jobs[failed.job].traits.means_torch:
        return  # One has died, or their flags are the lab's own.
    processes = [
        history.roster.processes[x.process] for x in history.of(Rendezvous) if history.actor(x).job == failed.job
    ]
    waiting = {each.node: each for each in processes if each.ended >= failed.ending.time}
    if not waiting or any(each.role != "launcher" for each in waiting.values()):
        return
    has_ranks = any(x.parent in waiting.values() and x.role == "rank" for x in history.roster.processes.values())
    if not has_ranks and (mistake := _mistake(failed, waiting)):
        finding.evidence.insert(0, mistake[0])
        finding.fix = mistake[1]


def explain_spare_launchers(failed: FailedJob, finding: Finding) -> None:
    """`srun torchrun` with a task for each GPU: the first to arrive train, and the others fail or wait."""
    history, first = failed.history, failed.first
    if first and first.actor.role != "launcher" and not is_script(first.process):
        return
    by_step: dict[tuple[int, str], set[Process]] = defaultdict(set)
    for event in history.of(Rendezvous):
        process = history.roster.processes[event.process]
        if process.job == failed.job and process.role == "launcher" and (launch := launch_of(history, process)):
            by_step[launch, process.node].add(process)
    for (_, node), launchers in sorted(by_step.items()):
        # A shell may start one after another.
        if len(launchers) > 1 and max(x.started for x in launchers) < min(x.ended for x in launchers):
            finding.evidence.insert(0, f"one step started {len(launchers)} launchers on {node}")
            finding.fix = "start one launcher on each node, as with srun --ntasks-per-node=1"
            return


def _mistake(failed: FailedJob, waiting: dict[str, Process]) -> tuple[str, str] | None:
    history, first_with = failed.history, dict[int, str]()
    for node, process in sorted(waiting.items()):
        rank = _number(_NODE_RANK, process)
        if rank is not None and first_with.setdefault(rank, node) != node and "c10d" not in str(process.argv):
            return (
                f"the launchers on {first_with[rank]} and {node} both have the node rank {rank}",
                "work the node rank out on each node: under srun, put $SLURM_NODEID inside bash -c '...'",
            )
    planned = history.planned_ranks(failed.job)
    wanted = max(_number(_NODES, each) or 0 for each in waiting.values())
    if wanted > len(planned):
        fix = "give it the number of nodes, and not that of ranks; a count that is spelled out does not follow --nodes"
        return f"they were told to wait for {wanted} nodes, and the job has {len(planned)}", fix
    # One that is only slow has started, and not yet come to the rendezvous.
    started = {x.node for x in history.roster.processes.values() if x.job == failed.job and _number(_NODES, x)}
    absent = ", ".join(node for node in planned if node not in waiting and node not in started)
    if wanted <= len(waiting) or not absent or history.of(FaultFired):
        return None
    if history.of(LoggedIn):
        fix = "start one on every node; in a `while read` loop, ssh needs -n or it swallows the other hosts"
    elif any(map(is_script, history.roster.principals(failed.job))):
        fix = "start one on every node, as with `srun --ntasks-per-node=1`; a batch script runs only on the first"
    else:
        fix = "start one on every node"
    return f"{counted(len(waiting), 'launcher')} waited for {wanted} nodes, and none was started on {absent}", fix


def _number(flag: re.Pattern[str], process: Process) -> int | None:
    found = flag.search(" ".join(process.argv))
    return int(found[1]) if found else None
