"""Reads the options of the programs that list and signal jobs."""

from __future__ import annotations

import getopt

from distlab.cluster.node_settings import user_name
from distlab.launchers.slurm.call import Call
from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag
from distlab.launchers.slurm.job import BatchJob
from distlab.launchers.slurm.programs.fields import fields_of


def read_options(call: Call, known: str) -> tuple[Flags, list[str]]:
    """`known` has entries such as `j:jobs=` and `:me`. The values of a repeated option are joined by commas."""
    pairs = [each.split(":") for each in known.split()]
    letters = "".join(letter + ":" * name.endswith("=") for letter, name in pairs if letter)
    names = {f"-{letter}": name.rstrip("=") for letter, name in pairs}
    try:
        found, rest = getopt.gnu_getopt(call.request.words, letters, [name for _, name in pairs])
    except getopt.GetoptError as error:
        if "argument" in error.msg:
            raise BadFlag(error.msg) from None
        raise UnsupportedFlag(f"`{call.request.program} {'-' * min(2, len(error.opt))}{error.opt}`") from None
    options: Flags = {}
    for typed, value in found:
        name = names.get(typed, typed.lstrip("-"))
        options[name] = f"{options[name]},{value}" if options.get(name) else value
    return options, rest


def matches(job: BatchJob, options: Flags) -> bool:
    """Whether a job passes the filters that all these programs have."""
    fields = fields_of(job)
    states = options.get("states", options.get("state", "ALL")).upper().split(",")
    return (
        ("jobs" not in options or any(job.is_named(each.partition(".")[0]) for each in options["jobs"].split(",")))
        and fields["JobName"] in options.get("name", fields["JobName"]).split(",")
        and user_name() in options.get("user", user_name()).split(",")
        and not {fields["State"], fields["StateCompact"], "ALL"}.isdisjoint(states)
    )
