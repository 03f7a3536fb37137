"""The seconds that it takes to bring nodes up and down, with no job in them."""

import json
import os
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

from distlab.base.caller import Caller
from distlab.cluster.node_settings import Wiring
from distlab.cluster.pool import ClusterPool
from distlab.runtimes.docker import engine
from distlab.runtimes.docker.base_image import ensure_base_image
from distlab.scenario.loading.loader import load_scenario
from support.images import compose_program


def measure_lab(runtime: str, nodes: int) -> float:
    """From nothing until every node's agent has answered, and then until all is removed."""
    with tempfile.TemporaryDirectory() as project:
        cluster = {"nodes": nodes, "gpus": "none"}
        scenario = load_scenario({"project": project, "cluster": cluster, "jobs": {"idle": {"command": "true"}}})
        began = time.perf_counter()
        pool = ClusterPool()
        try:
            pool.acquire(scenario, runtime, Caller.now(), Wiring(), [], "")[0].close()
        finally:
            pool.close()
        return time.perf_counter() - began


def measure_compose(nodes: int) -> float:
    """Compose has less to do: its containers only sleep, on one network, with no disks of their own."""
    folders = [path for path in ("/usr", "/bin", "/lib", "/lib64") if os.path.exists(path)]
    links = tuple((path, os.readlink(path)) for path in folders if os.path.islink(path))
    with engine.connect(Caller.now()) as api:
        image = ensure_base_image(api, links)
    volumes = [f"{path}:{path}:ro" for path in folders if not os.path.islink(path)]
    service = {"image": image, "pull_policy": "never", "command": ["/bin/sleep", "600"], "volumes": volumes}
    services = {f"node{index}": service | {"hostname": f"node{index}"} for index in range(nodes)}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "compose.yaml")
        file.write_text(json.dumps({"services": services, "networks": {"default": {"internal": True}}}))
        compose = [compose_program(), "--file", file, "--project-name", f"benchmark-{secrets.token_hex(4)}"]
        began = time.perf_counter()
        try:
            subprocess.run([*compose, "up", "--detach"], check=True, capture_output=True)
        finally:
            subprocess.run([*compose, "down", "--timeout", "0"], check=True, capture_output=True)
        return time.perf_counter() - began
