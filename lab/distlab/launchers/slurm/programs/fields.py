"""What Slurm's programs say of a job."""

from __future__ import annotations

import time

from distlab.cluster.node_settings import user_name
from distlab.launchers.slurm.allocation import CLUSTER_NAME
from distlab.launchers.slurm.flags import time_limit_s
from distlab.launchers.slurm.job import BatchJob

_COMPACT = {"PENDING": "PD", "RUNNING": "R", "COMPLETED": "CD", "FAILED": "F", "CANCELLED": "CA", "PREEMPTED": "PR"}


def fields_of(job: BatchJob) -> dict[str, str]:
    """By the names that sacct and `squeue --Format` have for them."""
    submission, allocation, flags = job.submission, job.allocation, job.submission.flags
    limit_s = time_limit_s(flags)
    used_s = (job.ended or int(time.time())) - allocation.started if allocation else 0
    nodelist = allocation.nodelist if allocation else ""
    fields = {
        "JobID": job.label,
        "JobIDRaw": job.id,
        "ArrayJobID": submission.id,
        "ArrayTaskID": "N/A" if job.index is None else job.index,
        "JobName": submission.name,
        "User": user_name(),
        "Account": flags.get("account", ""),
        "QOS": flags.get("qos", ""),
        "Comment": flags.get("comment", ""),
        "Partition": flags.get("partition", CLUSTER_NAME),
        "Cluster": CLUSTER_NAME,
        "State": job.state,
        "StateCompact": _COMPACT[job.state],
        "Reason": job.reason,
        "ReasonList": nodelist if job.state == "RUNNING" else f"({job.reason})",
        "Dependency": flags.get("dependency", "(null)"),
        "ExitCode": exit_code(job.status),
        "Requeue": int(submission.may_requeue),
        "Restarts": job.restarts,
        "NodeList": nodelist,
        "BatchHost": allocation.layout.hosts[allocation.nodes[0]] if allocation else "",
        "NNodes": len(submission.shape.tasks),
        "NTasks": sum(submission.shape.tasks),
        "NCPUS": sum(allocation.cpus if allocation else submission.shape.tasks),
        "Submit": _date(submission.time),
        "Start": _date(allocation.started) if allocation else "Unknown",
        "End": _date(job.ended) if job.ended else "Unknown",
        "EndTime": _date(job.ended or allocation.ends) if allocation and (job.ended or limit_s) else "Unknown",
        "Elapsed": _duration(used_s),
        "ElapsedRaw": used_s,
        "Timelimit": _duration(limit_s) if limit_s else "UNLIMITED",
        "TimeUsed": _short(used_s),
        "ShortTimelimit": _short(limit_s) if limit_s else "UNLIMITED",
        "TimeLeft": _short(max(0, limit_s - used_s)) if limit_s else "UNLIMITED",
        "Command": submission.script.path if submission.script and "wrap" not in flags else "(null)",
        "WorkDir": job.folder,
        "StdOut": job.output_paths.get("output", ""),
        "StdErr": job.output_paths.get("error", ""),
    }
    return {name: str(value) for name, value in fields.items()}


def exit_code(status: int) -> str:
    return f"{max(0, status)}:{max(0, -status)}"


def _date(moment: int) -> str:
    """Nodes keep UTC."""
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment))


def _duration(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    return f"{f'{days}-' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def _short(seconds: int) -> str:
    """As squeue shows it: 0:05, 1:30:00 or 1-00:00:00."""
    return _duration(seconds).removeprefix("00:").removeprefix("0")
