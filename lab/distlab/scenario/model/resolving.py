"""From a document to a scenario in which nothing is left implied. Never touches the disk."""

from __future__ import annotations

import os

from pydantic import ValidationError

from distlab.scenario.model.document import Document
from distlab.scenario.model.invalid import first_problem
from distlab.scenario.model.parts import STORED
from distlab.scenario.model.registry import LAUNCHERS, traits_of
from distlab.scenario.model.scenario import Job, Scenario


def resolve(document: Document, is_stored: bool = False) -> Scenario:
    """Raises a Problem for the first bad value. The document's `project` is already absolute, and `~` expanded."""
    try:
        scenario = Scenario.model_validate(document, context=STORED if is_stored else None)
    except ValidationError as error:
        raise first_problem(error, document) from None
    cluster = scenario.cluster
    if cluster.build is not None:
        build = os.path.normpath(os.path.join(scenario.project, cluster.build))
        cluster = cluster.model_copy(update={"build": build})
    jobs = {name: _with_launcher(job, bool(scenario.warm)) for name, job in scenario.jobs.items()}
    return scenario.model_copy(update={"cluster": cluster, "jobs": jobs})


def default_launcher(job: Job, warm: bool) -> str:
    # `env` starts sooner, but has no flags, so it would drop those that the job gives to torchrun.
    usual = "env" if warm and not job.options else "torchrun"
    return "per-node" if job.background else launcher_of_command(job) or usual


def launcher_of_command(job: Job) -> str | None:
    """For a command that starts with a launcher's own program, such as `mpirun`."""
    choosers = filter(None, (traits_of(name).launcher_for for name in LAUNCHERS))
    return next(filter(None, (choose(job.argv) for choose in choosers)), None)


def _with_launcher(job: Job, warm: bool) -> Job:
    if "launcher" in job.model_fields_set:
        return job
    resolved = job.model_copy(update={"launcher": default_launcher(job, warm)})
    # It stays marked as not given, so that a matrix axis or a later override of `warm` chooses again.
    resolved.model_fields_set.discard("launcher")
    return resolved
