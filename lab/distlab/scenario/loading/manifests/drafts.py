"""Pods as an operator makes them from its templates, before the kubelet has filled anything in."""

from __future__ import annotations

from dataclasses import dataclass, field

from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.manifests.objects import Manifest
from distlab.scenario.model.pods import Group, Restart

_POD_FIELDS = """
    containers initContainers volumes restartPolicy hostname subdomain hostAliases hostIPC dnsConfig dnsPolicy
    terminationGracePeriodSeconds affinity tolerations nodeSelector nodeName schedulerName schedulingGates priority
    priorityClassName preemptionPolicy topologySpreadConstraints imagePullSecrets serviceAccount serviceAccountName
    automountServiceAccountToken runtimeClassName securityContext enableServiceLinks os overhead hostPID
"""
_CONTAINER_FIELDS = """
    name image command args env envFrom workingDir volumeMounts resources ports restartPolicy imagePullPolicy
    securityContext stdin stdinOnce tty terminationMessagePath terminationMessagePolicy resizePolicy
"""


@dataclass
class ContainerTemplate:
    entry: Entry
    image: Entry
    command: list[str]
    args: list[str]
    env: list[Entry]
    mounts: list[Entry]
    resources: Entry

    @classmethod
    def read(cls, manifest: Manifest, entry: Entry) -> ContainerTemplate:
        manifest.note_other_fields(entry, _CONTAINER_FIELDS)
        command, args, env = entry["command"].texts(), entry["args"].texts(), list(entry["env"])
        return cls(entry, entry["image"], command, args, env, list(entry["volumeMounts"]), entry["resources"])

    @property
    def name(self) -> str:
        return self.entry["name"].required().text()

    def amount(self, resource: str, first: str = "limits") -> Entry:
        """Its limit, or else its request; or the other way round."""
        return (
            self.resources[first][resource] or self.resources["requests" if first == "limits" else "limits"][resource]
        )

    @property
    def gpus(self) -> int:
        names = {name for part in ("limits", "requests") for name, _ in self.resources[part].items()}
        return sum(self.amount(name).count(0, most=64) for name in names if name.endswith("/gpu") or "/mig-" in name)


@dataclass
class PodTemplate:
    spec: Entry
    labels: dict[str, str]
    annotations: dict[str, str]
    init_containers: list[ContainerTemplate]
    main: ContainerTemplate
    volumes: dict[str, Entry]

    @classmethod
    def read(cls, manifest: Manifest, template: Entry, main_name: str = "") -> PodTemplate:
        """The main container has the operator's name for it, or has GPUs, or comes first."""
        manifest.note_other_fields(template.required(), "metadata spec")
        spec, metadata = template["spec"].required(), template["metadata"]
        manifest.note_other_fields(spec, _POD_FIELDS)
        containers = [ContainerTemplate.read(manifest, each) for each in spec["containers"].required()]
        main = min(containers, key=lambda each: (each.name != main_name, not each.gpus))
        inits = [ContainerTemplate.read(manifest, each) for each in spec["initContainers"]]
        sidecars = [each for each in containers if each is not main]
        sidecars += [each for each in inits if each.entry["restartPolicy"].text() == "Always"]
        for each in sidecars:
            message = f"the sidecar {each.name} is not started"
            manifest.note_gap(each.entry, message, is_a_server=True)
        volumes = {each["name"].required().text(): each for each in spec["volumes"]}
        inits = [each for each in inits if each not in sidecars]
        return cls(spec, metadata["labels"].text_map(), metadata["annotations"].text_map(), inits, main, volumes)


@dataclass
class DraftPod:
    template: PodTemplate
    name: str
    hostname: str
    subdomain: str
    labels: dict[str, str]
    annotations: dict[str, str]
    restart: Restart
    group: str
    variables: dict[str, str] = field(default_factory=dict)
    """The operator's. They follow the main container's own, and so win over them."""
    index_variable: dict[str, str] = field(default_factory=dict)
    """For every container that does not set it itself."""
    ranks: int | None = None
    """How many the operator counts on."""
    is_awaited: bool = True


@dataclass(frozen=True)
class Service:
    name: str
    selector: dict[str, str]

    def selects(self, pod: DraftPod) -> bool:
        return bool(self.selector) and self.selector.items() <= pod.labels.items()


@dataclass
class Workload:
    pods: list[DraftPod] = field(default_factory=list)
    groups: dict[str, Group] = field(default_factory=dict)
    services: list[Service] = field(default_factory=list)
    """Those that the operator makes."""
    prerequisites: list[DraftPod] = field(default_factory=list)
    full_restarts: int = 0
