"""The command and the variables with which one container starts."""

from __future__ import annotations

import os
import re

from distlab.cluster.environment import with_probe
from distlab.launchers.base import Layout, Start
from distlab.probe.torch import torchrun_shape
from distlab.protocol.codes import Identity
from distlab.scenario.loading.manifests.secrets import secret_values
from distlab.scenario.model.pods import Container, Pods, expand_references, words_of

# Every pod is told where the API server is, and libraries know Kubernetes by it. Nothing answers there.
_API_SERVER = {
    "KUBERNETES_SERVICE_HOST": "10.96.0.1",
    "KUBERNETES_SERVICE_PORT": "443",
    "KUBERNETES_PORT": "tcp://10.96.0.1:443",
}
_COUNTS_NODES = re.compile(r"(PET_)?NNODES|NUM_(NODES|MACHINES)|JAX_NUM_PROCESSES|WORLD_SIZE")
_COUNTS_LOCAL_RANKS = re.compile(r"(PET_)?NPROC_PER_NODE|(NUM_)?GPUS_PER_NODE")
_PYTHONS_PROGRAMS = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed")


class Containers:
    def __init__(self, layout: Layout, pods: Pods) -> None:
        self._layout, self._pods = layout, pods
        self._by_node = pods.on_nodes(layout.scenario.cluster.nodes)
        self._secrets = secret_values(layout.scenario)
        self._is_reshaped = pods.is_reshaped({node: len(ranks) for node, ranks in layout.ranks.items()})
        self._has_image = bool(layout.scenario.cluster.image or layout.scenario.cluster.build)

    def main(self, node: str) -> Start:
        container = self._by_node[node].container
        job, usual = self._layout.job, self._pods.members[0].container.words
        # The kubelet takes `NAME=value` for a program.
        argv = words_of(container, usual if job.command == usual else job.argv, usual)
        return self._start(node, container, argv, {"role": "starter", "rank": self._layout.ranks[node][0]})

    def preparing(self, node: str, container: Container) -> Start:
        """What it does is no rank's doing."""
        return self._start(node, container, container.words, {"role": "launcher"})

    def _start(self, node: str, container: Container, words: list[str], identity: Identity) -> Start:
        job, of_node = self._layout.job, self._layout.environment(node)
        chosen = {name: of_node[name] for name in (*job.pass_env, *job.env) if name in of_node}
        own = self._variables(node, container, chosen)
        argv = [expand_references(word, own) for word in words]
        env = of_node | {"HOSTNAME": self._by_node[node].hostname} | own | self._torchruns_shape(node)
        if not self._has_image:
            # The manifest names its image's folders, where the caller's Python is not.
            if "PATH" in own and "PATH" not in chosen:
                env["PATH"] = f"{of_node['PATH']}:{own['PATH']}"
            if argv[0].startswith("/") and _PYTHONS_PROGRAMS.fullmatch(name := os.path.basename(argv[0])):
                argv[0] = "python" if name.startswith("python") else name
        return Start(node, argv, identity, with_probe(env), cwd=container.folder, is_whole_env=True)

    def _variables(self, node: str, container: Container, chosen: dict[str, str]) -> dict[str, str]:
        """`chosen` are the user's, which win over the manifest's."""
        variables = _API_SERVER | chosen
        for each in container.variables:
            if each.name in chosen:
                continue
            if each.secret:
                variables[each.name] = self._secrets[each.secret]
            elif each.is_address:
                variables[each.name] = self._layout.addresses[node]
            else:
                variables[each.name] = self._fitted(node, each.name, expand_references(each.text, variables))
        return variables

    def _fitted(self, node: str, name: str, value: str) -> str:
        """On a cluster of another shape than the manifest's, the variables that repeat the shape follow it."""
        if not self._is_reshaped:
            return value
        layout, members = self._layout, self._pods.members
        if name == "WORLD_SIZE" and value == str(sum(pod.ranks for pod in members)):
            return str(layout.world)
        if _COUNTS_NODES.fullmatch(name) and value == str(len(members)):
            return str(len(layout.ranks))
        if _COUNTS_LOCAL_RANKS.fullmatch(name) and value == str(self._by_node[node].ranks):
            return str(len(layout.ranks[node]))
        return value

    def _torchruns_shape(self, node: str) -> dict[str, str]:
        layout, pod, shape = self._layout, self._by_node[node], {}
        if len(layout.ranks) < len(self._pods.members):
            shape[torchrun_shape.NODES] = str(len(layout.ranks))
        if pod.has_automatic_ranks or self._is_reshaped:
            shape[torchrun_shape.RANKS_PER_NODE] = str(len(layout.ranks[node]))
        return shape
