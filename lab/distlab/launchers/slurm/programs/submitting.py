"""`sbatch` and `srun`."""

from __future__ import annotations

from pathlib import Path

from distlab.launchers.slurm.call import Call
from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag, flags_from_variables, parse_flags
from distlab.launchers.slurm.job import BatchJob
from distlab.launchers.slurm.queue import Queue
from distlab.launchers.slurm.script import BatchScript, parse_script, wrapped_script
from distlab.launchers.slurm.shape import asked_shape, granted_flags, granted_shape
from distlab.launchers.slurm.step import Step, StepRequest
from distlab.launchers.slurm.submission import Submission


def sbatch(queue: Queue, call: Call) -> None:
    request = call.request
    own, argv = parse_flags("sbatch", request.words)
    given = flags_from_variables("sbatch", request.env) | own
    if "wrap" in given:
        script = wrapped_script(given, argv)
    elif request.input is None:
        call.ask_for_file(argv[0] if argv else "")
        return
    else:
        name = argv[0] if argv else "sbatch"
        script = parse_script(
            Path(request.cwd, name), request.input, argv[0] if argv else "standard input", given, argv[1:]
        )
    jobs = _submit(queue, call, script, script.flags)
    job_id = jobs[0].submission.id
    if "parsable" in script.flags:
        call.print(str(job_id))
    elif "quiet" not in script.flags:
        call.print(f"Submitted batch job {job_id}")
    if "wait" in script.flags:
        queue.answer_at_end(call, jobs)
    else:
        call.exit(0)


def srun(queue: Queue, call: Call) -> None:
    request = StepRequest.of(call)
    job = queue.with_id(request.own["jobid"]) if "jobid" in request.own else queue.job_of(call)
    if job is None and "jobid" in request.own:
        raise BadFlag(f"Unable to confirm allocation for job {request.own['jobid']}: Invalid job id specified")
    step = Step(call, request, queue.services)
    if job is None:
        # Outside a job, srun makes one for its step.
        (job,) = _submit(queue, call, None, request.flags | {"job-name": step.name, "requeue": "no"})
    job.steps.append(step)


def _submit(queue: Queue, call: Call, script: BatchScript | None, flags: Flags) -> list[BatchJob]:
    shape, layout, parent = asked_shape(flags), queue.services.layout, queue.job_of(call)
    submission = Submission(script, flags, shape, shape.ranks, call.request.cwd, call)
    if script and parent and (like := parent.submission).is_resized and like.script and like.script.text == script.text:
        # A job that submits itself again is shrunk again.
        shape = granted_shape(script, like.ranks)
        submission = Submission(script, granted_flags(script, shape), shape, like.ranks, call.request.cwd, call, True)
    nodes = len(shape.tasks)
    if nodes > len(layout.ranks):
        raise UnsupportedFlag(f"a job of {nodes} nodes on a cluster of {len(layout.ranks)}; pass --nodes {nodes}")
    if nodes > len(queue.usable_nodes(submission)):
        raise UnsupportedFlag(f"a job of {nodes} nodes that share no folder; pass --shared .")
    gpus, least = max(shape.gpus), min(layout.gpus.get(node, 0) for node in layout.ranks)
    if layout.history.run.gpus != "none" and gpus > least:
        raise UnsupportedFlag(f"a job of {gpus} GPUs a node on nodes of {least}; pass --ranks-per-node {gpus}")
    if unknown := [each.job for each in submission.dependencies if each.job and not queue.named(each.job)]:
        raise BadFlag(f"Batch job submission failed: Job dependency problem: there is no job {unknown[0]}")
    return queue.submit(submission)
