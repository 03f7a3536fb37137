"""`squeue` and `sacct`."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass

from distlab.launchers.slurm.call import Call
from distlab.launchers.slurm.flags import BadFlag, UnsupportedFlag
from distlab.launchers.slurm.job import BatchJob
from distlab.launchers.slurm.programs.fields import exit_code, fields_of
from distlab.launchers.slurm.programs.options import matches, read_options
from distlab.launchers.slurm.queue import Queue
from distlab.probe.slurm.hostlist import compress

_SQUEUE_OPTIONS = """
    a:all h:noheader l:long r:array :me j:jobs= n:name= u:user= t:states= p:partition= o:format= O:Format=
"""
_SQUEUE_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_SQUEUE_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
# Each has the letter for `--format`, the name for `--Format`, the field and the heading.
_SQUEUE_TABLE = """
    i:JobArrayID:JobID:JOBID A:JobID:JobIDRaw:JOBID F:ArrayJobID:ArrayJobID:ARRAY_JOB_ID
    K:ArrayTaskID:ArrayTaskID:ARRAY_TASK_ID j:Name:JobName:NAME u:UserName:User:USER a:Account:Account:ACCOUNT
    P:Partition:Partition:PARTITION q:QOS:QOS:QOS k:Comment:Comment:COMMENT T:State:State:STATE
    t:StateCompact:StateCompact:ST r:Reason:Reason:REASON R:ReasonList:ReasonList:NODELIST(REASON)
    E:Dependency:Dependency:DEPENDENCY N:NodeList:NodeList:NODELIST B:BatchHost:BatchHost:EXEC_HOST
    D:NumNodes:NNodes:NODES C:NumCPUs:NCPUS:CPUS :NumTasks:NTasks:TASKS V:SubmitTime:Submit:SUBMIT_TIME
    S:StartTime:Start:START_TIME e:EndTime:EndTime:END_TIME M:TimeUsed:TimeUsed:TIME L:TimeLeft:TimeLeft:TIME_LEFT
    l:TimeLimit:ShortTimelimit:TIME_LIMIT o:Command:Command:COMMAND Z:WorkDir:WorkDir:WORK_DIR
    :StdOut:StdOut:STDOUT :StdErr:StdErr:STDERR :RestartCnt:Restarts:RESTART_COUNT
"""
_SQUEUE_COLUMNS = [each.split(":") for each in _SQUEUE_TABLE.split()]
_SACCT_OPTIONS = """
    a:allusers b:brief D:duplicates n:noheader p:parsable P:parsable2 X:allocations j:jobs= :name= u:user= s:state=
    o:format= :fields= :delimiter= S:starttime= E:endtime=
"""
_SACCT_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_SACCT_WIDTHS = {"JobID": -12, "JobIDRaw": -12, "ExitCode": 8, "NodeList": 15, "NNodes": 8, "NTasks": 8, "User": 9}
_SACCT_WIDTHS |= dict.fromkeys(("Start", "End", "Submit"), 19)
_SACCT_FIELDS = """
    JobID JobIDRaw JobName User Account QOS Comment Partition Cluster State Reason ExitCode Restarts NodeList NNodes
    NTasks NCPUS AllocCPUS AllocNodes Submit Start End Elapsed ElapsedRaw Timelimit WorkDir StdOut StdErr
"""
_SACCT_SYNONYMS = {"AllocCPUS": "NCPUS", "AllocNodes": "NNodes"}


@dataclass(frozen=True)
class _Column:
    field: str
    heading: str
    width: int
    is_right: bool
    after: str = ""

    def cell(self, text: str) -> str:
        fitted = text[: self.width or None]
        return (fitted.rjust(self.width) if self.is_right else fitted.ljust(self.width)) + self.after


def squeue(queue: Queue, call: Call) -> None:
    options, _ = read_options(call, _SQUEUE_OPTIONS)
    ids = options["jobs"].split(",") if "jobs" in options else []
    if len(ids) == 1 and not queue.named(ids[0]):
        raise BadFlag("Invalid job id specified")
    if "Format" in options:
        before, columns = "", [_named_column(each) for each in options["Format"].split(",")]
    else:
        before, *parts = options.get("format", _SQUEUE_LONG if "long" in options else _SQUEUE_DEFAULT).split("%")
        columns = [_lettered_column(each) for each in parts]
    jobs = [job for job in queue.jobs if matches(job, {"states": "PD,R"} | options)]
    rows = [] if "noheader" in options else [[each.heading for each in columns]]
    rows += [[fields[each.field] for each in columns] for fields in map(fields_of, jobs)]
    if "long" in options and "noheader" not in options:
        call.print(time.asctime(time.gmtime()))
    call.print(*(before + "".join(map(_Column.cell, columns, row)) for row in rows))
    call.exit(0)


def _lettered_column(text: str) -> _Column:
    match = re.fullmatch(r"(\.?)(\d{0,4})(.)(.*)", text, re.DOTALL)
    for letter, _, field, heading in _SQUEUE_COLUMNS:
        if match and match[3] == letter:
            return _Column(field, heading, int(match[2] or 0), bool(match[1]), match[4])
    raise UnsupportedFlag(f"`squeue --format=%{text.strip()}`")


def _named_column(text: str) -> _Column:
    typed, colon, form = text.partition(":")
    match = re.fullmatch(r"(\.?)(\d{0,4})(.*)", form if colon else "20", re.DOTALL)
    for _, name, field, heading in _SQUEUE_COLUMNS:
        if match and typed.lower() == name.lower():
            return _Column(field, heading, int(match[2] or 0), bool(match[1]), match[3])
    raise UnsupportedFlag(f"`squeue --Format={typed}`")


def sacct(queue: Queue, call: Call) -> None:
    options, _ = read_options(call, _SACCT_OPTIONS)
    default = "JobID,State,ExitCode" if "brief" in options else _SACCT_DEFAULT
    columns = [_sacct_column(each) for each in options.get("format", options.get("fields", default)).split(",") if each]
    records = []
    for job in (each for each in queue.jobs if matches(each, options)):
        fields = fields_of(job)
        fields["NodeList"] = fields["NodeList"] or "None assigned"
        records += [fields] if "allocations" in options else [fields, *(fields | each for each in _steps_of(job))]
    rows = [] if "noheader" in options else [[each.heading for each in columns]]
    is_parsable = bool(options.keys() & {"parsable", "parsable2"})
    rows += [["-" * each.width for each in columns]] if rows and not is_parsable else []
    rows += [[record[each.field] for each in columns] for record in records]
    if is_parsable:
        delimiter = options.get("delimiter", "|")
        call.print(*(delimiter.join(row) + delimiter * ("parsable" in options) for row in rows))
    else:
        call.print(*("".join(map(_marked_if_cut, columns, row)) for row in rows))
    call.exit(0)


def _marked_if_cut(column: _Column, text: str) -> str:
    return column.cell(text if len(text) <= column.width else f"{text[: column.width - 1]}+")


def _sacct_column(text: str) -> _Column:
    typed, _, size = text.strip().partition("%")
    name = next((each for each in _SACCT_FIELDS.split() if each.lower() == typed.lower()), None)
    if name is None:
        raise UnsupportedFlag(f"`sacct --format={typed}`")
    width = int(size) if re.fullmatch(r"-?[1-9]\d{0,3}", size) else _SACCT_WIDTHS.get(name, 10)
    return _Column(_SACCT_SYNONYMS.get(name, name), name, abs(width), width > 0, " ")


def _steps_of(job: BatchJob) -> list[dict[str, str]]:
    """How the record of the script and of each step differs from the job's."""

    def record(step: str, name: str, nodes: list[str], tasks: int) -> dict[str, str]:
        ids = {"JobID": f"{job.label}.{step}", "JobIDRaw": f"{job.id}.{step}", "JobName": name, "Partition": ""}
        return ids | {"NodeList": compress(nodes), "NNodes": str(len(nodes)), "NTasks": str(tasks)}

    records = [record("batch", "batch", [job.script.node], 1)] if job.script else []
    for step in (each for each in job.steps if each.number is not None):
        state = "RUNNING" if step.status is None else "FAILED" if step.status else "COMPLETED"
        nodes = list(dict.fromkeys(each.node for each in step.tasks))
        own = record(str(step.number), step.name, nodes, len(step.tasks))
        records.append(own | {"State": state, "ExitCode": exit_code(step.status or 0)})
    return records
