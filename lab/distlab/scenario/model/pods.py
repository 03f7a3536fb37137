"""The pods of a Kubernetes manifest, with all that the operators and the kubelet would have worked out for them.

The loader fills this in from a manifest. It is whole without that file, except for the values of Secrets.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from distlab.scenario.model.parts import Part, Seconds, Text

DEFAULT_SHARED_MEMORY_BYTES = 64 << 20
Restart = Literal["never", "container", "pod", "after-signal"]
"""What starts again when a pod fails. A whole pod runs its init containers again."""


class Content(Part):
    """A variable's value or a file's text."""

    text: str = ""
    secret: str | None = None
    """NAME/KEY of a Secret. Its value is read from the manifest for each run, and never stored."""


class Variable(Content):
    """In its `text`, `$(NAME)` stands for an earlier variable."""

    name: Text
    is_address: bool = False


class Container(Part):
    name: Text
    command: list[str] | None = None
    """None where the image's entry point would run. The job's command then stands for that."""
    args: list[str] = Field(default_factory=list)
    variables: list[Variable] = Field(default_factory=list)
    folder: Text | None = None

    @property
    def words(self) -> list[str]:
        return [*(self.command or []), *self.args]


class Pod(Part):
    name: Text
    hostname: Text
    domain: Text | None = None
    """What follows the hostname in its own hosts file."""
    names: list[str] = Field(default_factory=list)
    """Those under which other pods find it, the fullest first."""
    host_aliases: dict[str, str] = Field(default_factory=dict)
    init_containers: list[Container] = Field(default_factory=list)
    container: Container
    ranks: int = Field(1, ge=1)
    has_automatic_ranks: bool = False
    """Its torchrun would count the machine's GPUs or CPUs, and is given `ranks` instead."""
    gpus: int = Field(0, ge=0)
    shared_memory_bytes: int | None = Field(DEFAULT_SHARED_MEMORY_BYTES, ge=1)
    """None if only the machine limits it."""
    restart: Restart = "never"
    group: str = ""
    is_awaited: bool = True
    """False if the job succeeds without it."""


class Group(Part):
    """Pods that one controller looks after, such as those of one Job."""

    at_once: int | None = Field(None, ge=1)
    restarts: int | None = Field(None, ge=0)
    """For all its pods together. None is no limit."""
    restarts_per_pod: int | None = Field(None, ge=0)


class Gap(Part):
    """Something in the manifest that matters and is not imitated."""

    message: str
    signs: list[str] = Field(default_factory=list)
    """A failure whose error holds one of these words is put down to the gap."""
    is_a_server: bool = False
    """So is one that found nothing listening on its own pod's loopback."""
    is_the_image: bool = False
    """So is one that missed a file which only the image can have held."""


class Pods(Part):
    kind: Text
    files: list[Text]
    """The manifests, absolute or relative to the project."""
    has_namespace: bool = False
    """False if that is left to whoever applies the manifest."""
    members: list[Pod] = Field(min_length=1)
    """The first is node0. A smaller cluster has only the first ones."""
    groups: dict[str, Group] = Field(default_factory=dict)
    prerequisites: list[Container] = Field(default_factory=list)
    """Those of the Jobs that must complete first. They run on node0, one after another."""
    full_restarts: int = Field(0, ge=0)
    """How often all pods start again when a group has failed."""
    grace: Seconds = 30
    mounted_files: dict[str, Content] = Field(default_factory=dict)
    empty_folders: list[str] = Field(default_factory=list)
    """The private folders that last only as long as their pod."""
    links: dict[str, str] = Field(default_factory=dict)
    """From a path in the pods to the one that stands for it, absolute or relative to the project."""
    gaps: list[Gap] = Field(default_factory=list)

    def on_nodes(self, count: int) -> dict[str, Pod]:
        return {f"node{index}": pod for index, pod in enumerate(self.members[:count])}

    def is_reshaped(self, ranks_by_node: Mapping[str, int]) -> bool:
        return list(ranks_by_node.values()) != [pod.ranks for pod in self.members]

    @property
    def secrets(self) -> set[str]:
        containers = [each for pod in self.members for each in (*pod.init_containers, pod.container)]
        variables = [variable for each in (*containers, *self.prerequisites) for variable in each.variables]
        return {each.secret for each in (*variables, *self.mounted_files.values()) if each.secret}


def words_of(container: Container, command: list[str], usual: list[str]) -> list[str]:
    """What a main container runs. The job's `command` is the first pod's, `usual`, until all are given another."""
    if container.command is None:
        return [*command, *container.args]
    return container.words if command == usual else command


def expand_references(text: str, variables: Mapping[str, str]) -> str:
    """As the kubelet does: `$(NAME)` is replaced if there is such a variable, and `$$` is one dollar sign."""
    return re.sub(
        r"\$(?:\$|\(([^)]*)\))", lambda found: "$" if found[1] is None else variables.get(found[1], found[0]), text
    )


def literal(text: str) -> str:
    """What `expand_references` turns into this text."""
    return text.replace("$", "$$")
