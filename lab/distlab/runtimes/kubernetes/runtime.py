"""Makes a cluster's nodes as pods, in the namespace of the current context."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import wait

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.runtimes.base import (
    PREFIX_LENGTH,
    SUBNET,
    Build,
    ClusterPlan,
    ImageChanged,
    Nodes,
    Runtime,
    Spread,
    System,
    Unable,
    node_addresses,
)
from distlab.runtimes.kubernetes import objects, states
from distlab.runtimes.kubernetes.api import Api, Refused
from distlab.runtimes.kubernetes.lease import own_runs, remove_dead_runs
from distlab.runtimes.kubernetes.objects import PodPlan, Powers
from distlab.runtimes.kubernetes.pods import Place, Pods
from distlab.runtimes.kubernetes.survey import ORDINARY_USER, Survey, survey
from distlab.runtimes.kubernetes.template import read_template, read_wait_s
from distlab.runtimes.kubernetes.turns import in_turn
from distlab.runtimes.scratch import Scratch

_OPEN = "the cluster does not enforce the lab's network policy, so the nodes could reach addresses outside"
_LOOK_FOR_LEFTOVERS_S = 5
_FOR_THE_NETWORK = ("NET_ADMIN", "NET_RAW")
_LEVELS = (
    (Powers((0, 0), _FOR_THE_NETWORK), "its policy allows every fault, and every condition but nfs"),
    (Powers((0, 0)), "its policy allows root, and no condition or fault of the network"),
    (Powers((ORDINARY_USER, ORDINARY_USER)), "its policy allows no root, and no condition or fault of the network"),
)


class KubernetesRuntime(Runtime):
    name = "kubernetes"
    schedules_gpus = True
    fuse_advice = "only a privileged pod gets FUSE, and the lab makes none; use another runtime for that condition"

    def __init__(self, caller: Caller) -> None:
        template, wait_s = read_template(caller), read_wait_s(caller)
        self._caller = caller
        self._api = api = Api(caller)
        self._place = Place(api, template, wait_s)
        self._surveys: dict[str, Survey] = {}
        self._survey_lock = threading.Lock()
        self.announcement = f"using the Kubernetes context {api.context}, namespace {api.namespace}"

    def image_system(self, source: str | Build, tell: Callable[[str], None] = lambda _: None) -> System:
        if isinstance(source, Build):
            raise LabError("a cluster cannot build an image; push it to a registry, and name it with --image")
        return self._survey(source, tell).system

    def _survey(self, image: str, tell: Callable[[str], None]) -> Survey:
        with self._survey_lock:
            known = self._surveys.get(image)
            if not known or (known.details.done() and known.details.exception()):
                found = in_turn(lambda: survey(self._place, image, self._caller, tell), self._api, self._caller, tell)
                self._surveys[image] = found
            return self._surveys[image]

    def start(self, plan: ClusterPlan, scratch: Scratch, tell: Callable[[str], None]) -> Nodes:
        assert plan.system.image
        if plan.has_fuse:
            raise Unable(f"the condition nfs cannot be had: {self.fuse_advice}")
        found = self._survey(plan.system.image, tell)
        pods = in_turn(lambda: self._start_pods(plan, found, scratch, tell), self._api, self._caller, tell)
        with contextlib.ExitStack() as undo:
            undo.callback(pods.remove)
            self._require_same_image(pods, plan, found)
            nodes = _hand_over(pods, plan)
            if found.details.result().is_open and not plan.demands.network_for:
                nodes.remarks = {"network-policy": _OPEN}
            undo.pop_all()
        return nodes

    def _start_pods(self, plan: ClusterPlan, found: Survey, scratch: Scratch, tell: Callable[[str], None]) -> Pods:
        pods, demands = Pods(self._place, scratch), plan.demands
        plans = {node: _pod_plan(plan, index, pods.claim_name) for index, node in enumerate(plan.nodes)}
        try:
            pods.try_out(plans[plan.nodes[0]])
        except Refused as error:
            if not error.is_for_policy:
                raise
            if causes := [*demands.network_for, *demands.root_for]:
                needed = "root with NET_ADMIN" if demands.network_for else "root"
                what = f"{' and '.join(causes)} need{'s' * (len(causes) == 1)} {needed} in the pods"
                raise Unable(f"{what}, which the cluster's policy forbids: {error}") from None
            self._forget(found)
            raise
        pods.start(plans, lambda: found.details.result().files, any(disk.shared for disk in plan.disks), tell)
        return pods

    def _require_same_image(self, pods: Pods, plan: ClusterPlan, found: Survey) -> None:
        ids = {states.container_of(pods.state_of(node)).get("imageID", "") for node in plan.nodes}
        if len({each.partition("@")[2] for each in ids if "@" in each}) > 1:
            raise LabError(
                f"the cluster's machines have different images under the name {plan.system.image}; "
                "name it by its digest, or set `imagePullPolicy: Always` in the pod template"
            )
        if found.details.result().image_id not in ids:
            self._forget(found)

    def _forget(self, found: Survey) -> None:
        """Raises ImageChanged if the survey is an earlier lab's, since a tag or a policy may have changed since."""
        if found.kept_in:
            with self._survey_lock:
                found.kept_in.unlink(missing_ok=True)
                self._surveys = {image: each for image, each in self._surveys.items() if each is not found}
            raise ImageChanged(f"the image {found.system.image} or the namespace has changed")

    def abilities(self) -> str:
        own_runs(self._api, _LOOK_FOR_LEFTOVERS_S)
        with contextlib.ExitStack() as undo:
            undo.callback((scratch := Scratch(self._caller)).remove)
            for powers, words in _LEVELS:
                try:
                    Pods(self._place, scratch).try_out(PodPlan("doctor", "none.invalid/none", "python", powers))
                except Refused as error:
                    if not (refusal := error).is_for_policy:
                        raise
                else:
                    return f"runs need an --image; {words}"
        raise refusal

    def remove_leftovers(self) -> list[str]:
        return remove_dead_runs(self._api, _LOOK_FOR_LEFTOVERS_S)

    def close(self) -> None:
        for each in self._surveys.values():
            each.give_up()
        wait([each.details for each in self._surveys.values()])
        self._api.close()


def _powers(plan: ClusterPlan) -> Powers:
    """No more than the scenario needs. The job itself runs as the image's user in any case."""
    user, demands = plan.system.user, plan.demands
    if not (demands.root_for or demands.network_for):
        return Powers(user)
    of_network = _FOR_THE_NETWORK if demands.network_for else ()
    return Powers((0, 0), of_network + (("SYS_PTRACE",) if user != (0, 0) else ()))


def _pod_plan(plan: ClusterPlan, index: int, claim_name: str) -> PodPlan:
    node, system = plan.nodes[index], plan.system
    assert system.image
    volumes, mounts = objects.disks_of(plan, node, claim_name)
    return PodPlan(
        plan.hostname(node),
        system.image,
        system.python,
        _powers(plan),
        ranks=max(plan.demands.ranks[index], 1),
        gpus=len(plan.gpus[index]) if plan.gpus else 0,
        timeout_s=plan.demands.timeout_s,
        volumes=volumes,
        mounts=mounts,
    )


def _hand_over(pods: Pods, plan: ClusterPlan) -> Nodes:
    own = {node: pods.address_of(node) for node in plan.nodes}
    has_overlay = bool(plan.demands.network_for)
    addresses = node_addresses(SUBNET, plan.nodes) if has_overlay else own
    for node in plan.nodes:
        peers = [address for other, address in own.items() if other != node]
        overlay = {"address": addresses[node], "prefix": PREFIX_LENGTH, "peers": peers} if has_overlay else None
        pods.run(node, f"{__package__}.node", [disk.path for disk in plan.disks if disk.shared], overlay)
    machines = {node: pods.state_of(node)["spec"]["nodeName"] for node in plan.nodes}
    return Nodes(
        {node: pods.streams[node] for node in plan.nodes},
        addresses,
        pods.remove,
        unseeded=[disk for disk in plan.disks if disk.seed],
        can_change_system=_powers(plan).may_be_root,
        can_change_network=has_overlay,
        spread=Spread(machines, own, states.MEMORY_ADVICE),
    )
