"""The `ssh` sessions of a run."""

from __future__ import annotations

import shlex

from distlab.history.history import History
from distlab.history.roster import Process
from distlab.protocol import ssh
from distlab.protocol.events import LoggedIn
from distlab.protocol.launched_ranks import program_of


def failed_ssh_calls(history: History, job: str) -> list[tuple[str, int]]:
    """Each as a command, with its exit status."""
    calls = []
    for process in history.roster.processes.values():
        start = next((at + 1 for at, word in enumerate(process.argv[:4]) if ssh.CLIENT in word), None)
        start = start or int(program_of(process.argv) == "ssh")
        if start and process.job == job and process.exit and (status := process.exit.status):
            calls.append((shlex.join(["ssh", *process.argv[start:]]), status))
    return calls


def login_behind(history: History, process: Process, variable: str) -> LoggedIn | None:
    """The session on the way to a process in which a variable was left behind."""
    own = {each.id for each in process.lineage()}
    return next((each for each in history.of(LoggedIn) if each.process in own and variable in each.left_behind), None)


def left_behind(history: History, process: Process) -> set[str]:
    """The variables that did not reach a process or, if it is in no session, the sessions that it opened."""
    processes, logins = history.roster.processes, history.of(LoggedIn)
    above = [each for each in logins if processes[each.process] in process.lineage()]
    below = [each for each in logins if process in processes[each.process].lineage() and not process.raised]
    return {name for login in above or below for name in login.left_behind}
