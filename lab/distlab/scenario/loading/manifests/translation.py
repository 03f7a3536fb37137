"""From a manifest's job to the cluster and the job of a scenario."""

from __future__ import annotations

import ipaddress
import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from distlab.base.errors import ScenarioError
from distlab.base.paths import is_within, shorten
from distlab.base.words import one_of
from distlab.scenario.loading.manifests.batch import job_workload, jobset_workload
from distlab.scenario.loading.manifests.code_paths import CodePaths
from distlab.scenario.loading.manifests.commands import CommandText, as_count
from distlab.scenario.loading.manifests.drafts import ContainerTemplate, DraftPod, Workload
from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.manifests.objects import Manifest
from distlab.scenario.loading.manifests.pytorch_job import pytorch_workload
from distlab.scenario.loading.manifests.services import CLUSTER_DOMAIN, names_of, services_of
from distlab.scenario.loading.manifests.train_job import train_workload
from distlab.scenario.loading.manifests.variables import PodVariables
from distlab.scenario.loading.manifests.volumes import Volumes, shared_memory_bytes
from distlab.scenario.loading.text import read_text
from distlab.scenario.model import limits
from distlab.scenario.model.pods import Container, Pod, Pods, words_of

_WORKLOADS: dict[str, Callable[[Manifest], Workload]] = {
    "Job": job_workload,
    "JobSet": jobset_workload,
    "PyTorchJob": pytorch_workload,
    "TrainJob": train_workload,
}
_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed", "bash", "sh")
_LONGEST_HOSTNAME = 63


@dataclass(frozen=True)
class UsersChoices:
    """What options, or a scenario around the manifest, say."""

    command: list[str] | None
    variables: dict[str, str]
    passed_variables: set[str]
    folders: set[str]
    has_image: bool


def _only_job(objects: list[Entry], shown: str) -> Entry:
    jobs = [each for each in objects if each["kind"].text() in _WORKLOADS]
    if not jobs:
        kinds = ", ".join(dict.fromkeys(each["kind"].text() for each in objects)) or "nothing"
        place = objects[0].place if objects else shown
        raise ScenarioError(f"{place}: holds {kinds}, and the lab runs a {one_of(_WORKLOADS)}")
    if len(jobs) > 1:
        jobs[1].refuse(f"a second job starts here, after that at {jobs[0].place}; give each a file of its own")
    if (version := jobs[0]["apiVersion"]).required().text() != "batch/v1" and jobs[0]["kind"].text() == "Job":
        version.refuse("the lab knows only the Job of batch/v1")
    return jobs[0]


class Translation:
    def __init__(self, objects: list[Entry], shown: str, choices: UsersChoices) -> None:
        self.manifest = manifest = Manifest(objects, _only_job(objects, shown))
        self._kind, self._choices = manifest.job["kind"].text(), choices
        self._workload = workload = _WORKLOADS[self._kind](manifest)
        if not 0 < len(workload.pods) <= limits.NODES:
            manifest.job.refuse(f"makes {len(workload.pods)} pods, where a cluster has 1 to {limits.NODES} nodes")
        self._mains = [self._container(pod, pod.template.main) for pod in workload.pods]
        self.command = choices.command or self._own_command()

    def _own_command(self) -> list[str]:
        for pod, container in zip(self._workload.pods, self._mains, strict=True):
            if container.command is None:
                raise ScenarioError(
                    f"{pod.template.main.entry.place}: the container {container.name} has no `command`, and the lab "
                    "does not read its image; give the image's entry point after --, as in `-- python train.py`"
                )
        return self._mains[0].words

    def _container(self, pod: DraftPod, template: ContainerTemplate) -> Container:
        command, args, given = template.command, template.args, self._choices
        if not command and args and posixpath.basename(args[0]) in _PROGRAMS:
            command, args = args, []  # Its image has no entry point, or one that runs its arguments.
        if command and not command[0].strip():
            template.entry["command"].refuse("starts with an empty word")
        variables = PodVariables(self.manifest, pod, {*given.variables, *given.passed_variables}).of(template)
        folder = template.entry["workingDir"].path() if template.entry["workingDir"] else None
        return Container(name=template.name, command=command or None, args=args, variables=variables, folder=folder)

    def _text_of(self, container: Container, is_main: bool) -> CommandText:
        words = words_of(container, self.command, self._mains[0].words) if is_main else container.words
        return CommandText.of(container, words, self._choices.variables)

    @property
    def scripts(self) -> list[str]:
        """Those of the first pod, under each path that they may have there."""
        text = self._text_of(self._mains[0], is_main=True)
        folders = ["", self._mains[0].folder or "", *text.folders]
        return [posixpath.join(folder, script) for folder in folders for script in (*text.scripts, *text.module_files)]

    def finish(self, project: str, home: str, files: list[Path]) -> tuple[Pods, list[str], list[str]]:
        """The pods, the shared folders and the private ones."""
        manifest, workload = self.manifest, self._workload
        templates = {id(pod.template): pod.template for pod in (*workload.pods, *workload.prerequisites)}
        self._volumes = volumes = Volumes(manifest, list(templates.values()), len(workload.pods))
        self._code = CodePaths(project, home)
        services = services_of(manifest, workload)
        members = [
            self._pod(pod, main, names_of(manifest, pod, services))
            for pod, main in zip(workload.pods, self._mains, strict=True)
        ]
        prerequisites = [
            each
            for pod in workload.prerequisites
            for each in self._preparing(pod, [*pod.template.init_containers, pod.template.main])
        ]
        volumes.place_disks(self._code, self._choices.folders)
        pods = Pods(
            kind=self._kind,
            files=[shorten(os.path.realpath(file), project) for file in files],
            has_namespace=bool(manifest.job["metadata"]["namespace"]),
            members=members,
            groups=workload.groups,
            prerequisites=prerequisites,
            full_restarts=workload.full_restarts,
            grace=workload.pods[0].template.spec["terminationGracePeriodSeconds"].count(30),
            mounted_files=volumes.files,
            empty_folders=volumes.empty_folders,
            links=self._code.links,
            gaps=list(manifest.gaps.values()),
        )
        return pods, volumes.shared, volumes.private

    def _pod(self, pod: DraftPod, main: Container, names: list[str]) -> Pod:
        manifest, template = self.manifest, pod.template
        if len(pod.hostname) > _LONGEST_HOSTNAME:
            manifest.job["metadata"]["name"].refuse(f"makes the hostname {pod.hostname}, of more than 63 characters")
        if template.main.image and not self._choices.has_image:
            message = f"the pods ran in your environment, and not in {template.main.image.text()}; --image names one"
            signs = ("No module named", "command not found", ": not found")
            manifest.note_gap(template.main.image, message, *signs, is_the_image=True)
        if memory := template.main.resources["limits"]["memory"]:
            manifest.note_gap(memory, "the limit of memory is not enforced")
        main, text = self._located(main, template.main, is_main=True)
        gpus, wanted = template.main.gpus, text.ranks_wanted(len(self._mains))
        is_automatic = wanted == "cpu" or (wanted == "auto" and not gpus)
        if is_automatic:
            message = (
                f"torchrun's `{wanted}` is a rank for each CPU of the machine; the lab takes --ranks-per-node, or 1"
            )
            manifest.note_gap(template.main.entry, message)
        ranks = as_count(wanted) or (gpus if wanted and not is_automatic else pod.ranks) or 1
        aliases = {
            name: _address(each["ip"]) for each in template.spec["hostAliases"] for name in each["hostnames"].texts()
        }
        return Pod(
            name=pod.name,
            hostname=pod.hostname,
            domain=f"{pod.subdomain}.{manifest.namespace}.{CLUSTER_DOMAIN}" if pod.subdomain else None,
            names=names,
            host_aliases=aliases,
            init_containers=self._preparing(pod, template.init_containers),
            container=main,
            ranks=ranks,
            has_automatic_ranks=is_automatic,
            gpus=gpus,
            shared_memory_bytes=shared_memory_bytes(template),
            restart=pod.restart,
            group=pod.group,
            is_awaited=pod.is_awaited,
        )

    def _preparing(self, pod: DraftPod, templates: list[ContainerTemplate]) -> list[Container]:
        containers = []
        for template in templates:
            if (container := self._container(pod, template)).command:
                containers.append(self._located(container, template, is_main=False)[0])
            else:
                message = f"the container {template.name} is not run, as only its image knows its command"
                self.manifest.note_gap(template.entry, message, *(each["mountPath"].path() for each in template.mounts))
        return containers

    def _located(
        self, container: Container, template: ContainerTemplate, is_main: bool
    ) -> tuple[Container, CommandText]:
        """Finds its code in the project. Its text then goes on with the shell scripts that it runs."""
        code, volumes, text = self._code, self._volumes, self._text_of(container, is_main)
        for script in [each for each in text.scripts if each.endswith(".sh")]:
            self._link_code(container, text)
            text = text.followed_by(self._read(posixpath.join(container.folder or "", script)))
        self._link_code(container, text)
        folders = [*filter(None, [container.folder]), *text.folders, code.project]
        for script in self._text_of(container, is_main).scripts if not self._choices.has_image else ():
            paths = [posixpath.normpath(posixpath.join(folder, script)) for folder in folders]
            if not any(each in volumes.files or os.path.exists(Path(code.project, code.place(each))) for each in paths):
                message = f"{script} is not in the project, {code.project}; name its folder with --set project=FOLDER"
                self.manifest.note_gap(template.entry, message, script)
        folder = container.folder
        if folder and not (code.is_linked(folder) or self._is_in_a_volume(folder)):
            container = container.model_copy(update={"folder": None})
        return container, text

    def _is_in_a_volume(self, path: str) -> bool:
        return any(is_within(path, each) for each in self._volumes.paths)

    def _link_code(self, container: Container, text: CommandText) -> None:
        files = self._volumes.files
        for script in text.scripts:
            if script.startswith("/") and script not in files:
                self._code.find_script(script)
        relative = [each for each in text.scripts if not each.startswith("/")]
        for folder in (*filter(None, [container.folder]), *text.folders):
            from_project = [each for each in relative if posixpath.join(folder, each) not in files]
            self._code.enter(folder, from_project, self._is_in_a_volume(folder))

    def _read(self, path: str) -> str:
        if mounted := self._volumes.files.get(posixpath.normpath(path)):
            return mounted.text
        file = Path(self._code.project, self._code.place(path))
        is_readable = os.path.isfile(file) and os.access(file, os.R_OK) and file.stat().st_size <= limits.FILE_BYTES
        return read_text(file, limits.FILE_BYTES) if is_readable else ""


def _address(entry: Entry) -> str:
    try:
        return str(ipaddress.ip_address(entry.text()))
    except ValueError:
        entry.refuse("expected an IP address")
