"""What changes about nodes that stand for pods: their names, their files and their mount points."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass

from distlab.base.errors import LabError
from distlab.base.paths import is_within
from distlab.runtimes.base import System
from distlab.scenario.loading.manifests.secrets import secret_values
from distlab.scenario.model.pods import Pod
from distlab.scenario.model.scenario import Scenario

_MOST_ENTRIES_TO_SPLIT = 200


@dataclass(frozen=True)
class PodSettings:
    by_node: dict[str, Pod]
    files: dict[str, str] = dataclasses.field(repr=False)
    links: dict[str, str]
    has_dns: bool

    @classmethod
    def of(cls, scenario: Scenario, has_dns: bool) -> PodSettings | None:
        if (pods := scenario.cluster.pods) is None:
            return None
        secrets = secret_values(scenario)
        files = {path: secrets[each.secret] if each.secret else each.text for path, each in pods.mounted_files.items()}
        links = {path: os.path.normpath(os.path.join(scenario.project, target)) for path, target in pods.links.items()}
        return cls(pods.on_nodes(scenario.cluster.nodes), files, links, has_dns)

    def host_names(self, node: str) -> dict[str, list[str]]:
        """By node, the names in this one's hosts file. A name for several pods is left to the name server."""
        own = self.by_node[node]
        known = {
            other: [name for name in pod.names if name.partition(".")[0] == pod.hostname]
            for other, pod in self.by_node.items()
            if self.has_dns
        }
        in_domain = [f"{own.hostname}.{own.domain}"] if own.domain else []
        return known | {node: list(dict.fromkeys([*in_domain, own.hostname, *known.get(node, [])]))}

    def zone(self, addresses: dict[str, str]) -> str:
        """What the name server knows, as lines of an address and its names."""
        named = {node: pod.names for node, pod in self.by_node.items() if self.has_dns}
        return "".join(f"{addresses[node]} {' '.join(names)}\n" for node, names in named.items() if node in addresses)


def with_room_for(system: System, paths: Iterable[str]) -> System:
    """The caller's system, with nothing read-only in the way of these paths.

    Images keep code and data in places such as /opt/ml and /usr/src/app. A folder of the caller's on the way there is
    mounted entry by entry, so that one more can be made beside them.
    """
    mounts, links = {place: source for source, place in system.read_only}, list(system.links)
    for path in paths:
        while holder := next((place for place in mounts if is_within(path, place)), None):
            source = mounts.pop(holder)
            try:
                names = [] if holder == path else os.listdir(source)
            except OSError as error:
                raise LabError(
                    f"the pods' {path} cannot be made, as {holder} cannot be listed: {error.strerror}"
                ) from None
            if len(names) > _MOST_ENTRIES_TO_SPLIT or is_within(system.python, path):
                raise LabError(
                    f"the pods' {path} lies in your own system's {holder}; run them in an image with --image"
                )
            for entry, place in ((os.path.join(source, name), os.path.join(holder, name)) for name in names):
                if not os.path.islink(entry):
                    mounts[place] = entry
                elif place != path:
                    links.append((place, os.readlink(entry)))
    read_only = tuple((source, place) for place, source in mounts.items())
    return dataclasses.replace(system, read_only=read_only, links=tuple(links))
