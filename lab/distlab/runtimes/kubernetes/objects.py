"""The pods, the claim and the network policy of a run, as the API takes them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from distlab.base.paths import is_within
from distlab.protocol.node_paths import LIBRARY
from distlab.protocol.requests import NAME_SERVER
from distlab.runtimes.base import ClusterPlan, Disk
from distlab.runtimes.kubernetes.template import Json, Template, merged

CONTAINER = "node"
RUN_LABEL, FENCED_LABEL = "distlab/run", "distlab/fenced"
LINE = "/.distlab/line"
"""Where process 1 waits for the lab's streams."""
_MILLICORES_PER_RANK, _MEGABYTES_PER_RANK, _MEGABYTES_PER_NODE = 200, 512, 128
_SMALL_REQUESTS, _SMALL_LIMITS = {"cpu": "100m", "memory": "128Mi"}, {"cpu": "1", "memory": "512Mi"}
_CLAIM_SIZE = "10Gi"
# The timeout stands still while someone is in a debugger.
_DEADLINE_PAST_TIMEOUT_S = 12 * 3600
# Root's power over files and processes, all of which the `baseline` policy allows.
_OF_ROOT = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETPCAP", "SETUID"]
_DECIDED_BY_THE_LAB = ("command", "args", "workingDir", "livenessProbe", "readinessProbe", "startupProbe", "tty")


@dataclass(frozen=True)
class Powers:
    """Those of process 1."""

    user: tuple[int, int] | None
    """None for the image's own."""
    beyond_root: tuple[str, ...] = ()

    @property
    def may_be_root(self) -> bool:
        return self.user is None or self.user[0] == 0


@dataclass(frozen=True)
class PodPlan:
    hostname: str
    image: str
    python: str
    powers: Powers
    ranks: int = 0
    gpus: int = 0
    timeout_s: float = 0
    volumes: list[Json] = field(default_factory=list)
    mounts: list[Json] = field(default_factory=list)
    is_fenced: bool = True


def pod(plan: PodPlan, run: str, template: Template) -> Json:
    """The template may change the first layer, and not the last."""
    own = {key: value for key, value in template.container.items() if key not in _DECIDED_BY_THE_LAB}
    own = own if plan.ranks else _made_small(own)
    container = merged(
        {
            "resources": {"requests": _requests(plan, own)},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            # CUDA's images ask for every GPU of the machine, and some clusters then give them.
            "env": [] if plan.gpus else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        },
        own,
        {
            "name": CONTAINER,
            "image": plan.image,
            "command": [plan.python, "-ISB", "-c", _boot_source(), LINE, LIBRARY],
            "workingDir": "/",
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": _security(plan.powers),
            "resources": {"limits": {"nvidia.com/gpu": plan.gpus}} if plan.gpus else {},
            "volumeMounts": [{"name": "distlab-kit", "mountPath": "/.distlab"}, *plan.mounts],
        },
    )
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    has_own_spread = "topologySpreadConstraints" in template.pod.get("spec", {})
    defaults = {
        "activeDeadlineSeconds": int(plan.timeout_s) + _DEADLINE_PAST_TIMEOUT_S,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}
        | ({"fsGroup": plan.powers.user[1]} if plan.powers.user and not plan.powers.may_be_root else {}),
        "topologySpreadConstraints": []
        if has_own_spread
        else [spread | {"labelSelector": {"matchLabels": {RUN_LABEL: run}}}],
    }
    fixed = {
        "containers": [container],
        "hostname": plan.hostname,
        "restartPolicy": "Never",
        # The agent answers the node's look-ups, on a port below 1024.
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": [NAME_SERVER], "options": [{"name": "attempts", "value": "1"}]},
        "securityContext": {"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]},
        "volumes": [{"name": "distlab-kit", "emptyDir": {}}, *plan.volumes],
    }
    labels = {FENCED_LABEL: run} if plan.is_fenced else {}
    # A sidecar's proxy would stand between the ranks, and keep the pod from ending.
    no_mesh = {"labels": {"sidecar.istio.io/inject": "false"}, "annotations": {"linkerd.io/inject": "disabled"}}
    return merged(
        {"apiVersion": "v1", "kind": "Pod", "metadata": no_mesh, "spec": defaults},
        template.pod,
        {"metadata": {"labels": labels}, "spec": fixed},
    )


@cache
def _boot_source() -> str:
    return Path(__file__).with_name("boot.py").read_text(encoding="utf-8")


def _requests(plan: PodPlan, container: Json) -> Json:
    requests = {
        "cpu": f"{plan.ranks * _MILLICORES_PER_RANK}m",
        "memory": f"{_MEGABYTES_PER_NODE + plan.ranks * _MEGABYTES_PER_RANK}Mi",
    }
    # With only a limit given, Kubernetes asks for that much.
    return {name: amount for name, amount in requests.items() if name not in _amounts(container).get("limits", {})}


def _amounts(container: Json) -> dict[str, Json]:
    resources = container.get("resources")
    parts = resources.items() if isinstance(resources, dict) else ()
    return {part: amounts for part, amounts in parts if isinstance(amounts, dict)}


def _made_small(container: Json) -> Json:
    """For a pod with no ranks. It keeps the kinds of limit, since a quota may demand them."""
    limits = {name: most for name, most in _SMALL_LIMITS.items() if name in _amounts(container).get("limits", {})}
    return container | {"resources": {"requests": _SMALL_REQUESTS, "limits": limits}}


def _security(powers: Powers) -> Json:
    security: Json = {"capabilities": {"add": [*_OF_ROOT, *powers.beyond_root]}} if powers.may_be_root else {}
    if powers.user:
        security |= {"runAsUser": powers.user[0], "runAsGroup": powers.user[1], "runAsNonRoot": not powers.may_be_root}
    return security


def disks_of(plan: ClusterPlan, node: str, claim_name: str) -> tuple[list[Json], list[Json]]:
    """A pod's volumes and mounts. The shared disks are folders of one claim."""
    size = plan.shared_memory_bytes.get(node)
    volumes: list[Json] = [
        {"name": "distlab-shm", "emptyDir": {"medium": "Memory"} | ({"sizeLimit": size} if size else {})}
    ]
    mounts: list[Json] = [{"name": "distlab-shm", "mountPath": "/dev/shm"}]
    if any(disk.shared for disk in plan.disks):
        volumes.append({"name": "distlab-shared", "persistentVolumeClaim": {"claimName": claim_name}})

    def place_in(disk: Disk, relative: str = "") -> Json:
        index = plan.disks.index(disk)
        inner = os.path.join(f"disk{index}" if disk.shared else "", relative).rstrip("/")
        return {"name": "distlab-shared" if disk.shared else f"distlab-disk{index}"} | (
            {"subPath": inner} if inner else {}
        )

    for index, disk in sorted(enumerate(plan.disks), key=lambda each: each[1].path.count("/")):
        volumes += [] if disk.shared else [{"name": f"distlab-disk{index}", "emptyDir": {}}]
        mounts.append(place_in(disk) | {"mountPath": disk.path})
        holders = [other for other in plan.disks if other is not disk and is_within(disk.path, other.path)]
        holder = max(holders, key=lambda other: len(other.path), default=None)
        if holder and (way := os.path.dirname(os.path.relpath(disk.path, holder.path))):
            # The folders on the way to a mount would be root's alone, but kubelet makes those of a subPath for all.
            mounts.append(place_in(holder, way) | {"mountPath": f"/.distlab/ways/{index}"})
    return volumes, mounts


def claim(template: Template) -> Json:
    own = merged({"spec": {"resources": {"requests": {"storage": _CLAIM_SIZE}}}}, template.claim)
    return merged(
        own, {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": {"accessModes": ["ReadWriteMany"]}}
    )


def network_policy(run: str) -> Json:
    """The nodes reach each other and nothing else."""
    nodes = {"podSelector": {"matchLabels": {FENCED_LABEL: run}}}
    rules = {"policyTypes": ["Ingress", "Egress"], "ingress": [{"from": [nodes]}], "egress": [{"to": [nodes]}]}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "spec": nodes | rules}


def welcoming_policy(run: str) -> Json:
    """Lets a run's other pods be reached, so that only the first policy can keep its nodes from them."""
    others = {"matchLabels": {RUN_LABEL: run}, "matchExpressions": [{"key": FENCED_LABEL, "operator": "DoesNotExist"}]}
    rules = {"policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": {"matchLabels": {FENCED_LABEL: run}}}]}]}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "spec": {"podSelector": others} | rules}
