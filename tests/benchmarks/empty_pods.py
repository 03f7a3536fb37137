"""The seconds that it takes to bring pods up and down, by the lab and by a bare Job."""

import atexit
import json
import os
import secrets
import tempfile
import time
from contextlib import ExitStack
from functools import cache

from distlab.base.caller import Caller
from distlab.cluster.node_settings import Wiring
from distlab.cluster.pool import ClusterPool
from distlab.scenario.loading.loader import load_scenario
from kubernetes_cluster import running_cluster
from support.on_kubernetes import Space


@cache
def _space():
    atexit.register((stack := ExitStack()).close)
    return Space(stack.enter_context(running_cluster()))


def measure_lab(nodes: int, is_first: bool) -> float:
    """From nothing until every node's agent has answered, and then until the pods are gone."""
    space = _space()
    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as empty:
        cluster = {"nodes": nodes, "image": space.image()}
        scenario = load_scenario({"project": project, "cluster": cluster, "jobs": {"idle": {"command": "true"}}})
        cache = {"XDG_CACHE_HOME": empty if is_first else str(space.cluster.folder / "cache")}
        caller = Caller({**os.environ, **space.variables, **cache}, Caller.now().folder)
        began = time.perf_counter()
        pool = ClusterPool()
        try:
            pool.acquire(scenario, "kubernetes", caller, Wiring(), [], "")[0].close()
        finally:
            pool.close()
        seconds = time.perf_counter() - began
    assert not space.objects("pods")
    return seconds


def measure_job(pods: int) -> float:
    """Its pods run `true` from the same image, and have no volume and no stream."""
    space, name = _space(), f"bare-{secrets.token_hex(4)}"
    security = {"runAsUser": 1000, "runAsNonRoot": True, "allowPrivilegeEscalation": False}
    security |= {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}}
    container = {"name": "idle", "image": space.image(), "command": ["true"], "securityContext": security}
    spec = {"restartPolicy": "Never", "automountServiceAccountToken": False, "containers": [container]}
    shape = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": {"spec": spec}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": shape}
    began = time.perf_counter()
    space.kubectl("create", "--validate=false", "--filename=-", input=json.dumps(job))
    space.kubectl("wait", "--for=condition=Complete", f"job/{name}", "--timeout=300s")
    space.kubectl("delete", f"job/{name}", "--cascade=foreground")
    return time.perf_counter() - began
