"""What a test does with a running cluster."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from kubernetes_cluster.archives import save_image
from kubernetes_cluster.commands import run
from kubernetes_cluster.credentials import server_of, write_kubeconfig
from kubernetes_cluster.programs import kubernetes_programs

MACHINES = ("machine-0", "machine-1")
_ACCOUNT = "tester"


@dataclass(frozen=True)
class Namespace:
    name: str
    kubeconfig: Path


class Cluster:
    machines = MACHINES

    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self.admin_kubeconfig = folder / "admin.kubeconfig"
        self.kubectl_program = kubernetes_programs() / "bin/kubectl"

    @classmethod
    def at(cls, folder):
        """The cluster that another process keeps up."""
        return cls(Path(folder).resolve(), Path(folder, "name").read_text())

    def container_of(self, machine):
        return f"{self.name}-{machine}"

    def kubectl(self, *words, input=None):
        """As the administrator. A later `--kubeconfig` among the words takes its place."""
        options = (f"--kubeconfig={self.admin_kubeconfig}", f"--cache-dir={self.folder / 'kubectl-cache'}")
        return run(self.kubectl_program, *options, *words, input=input or "")

    def load_image(self, tag):
        """Copies an image from the Docker engine to both machines, unless they have it as it is now."""
        identity = f"{self.name} {run('docker', 'image', 'inspect', '--format={{.Id}}', tag)}"
        stem = f"image-{quote(tag, safe='')}"
        mark, archive = self.folder / f"{stem}.loaded", self.folder / f"{stem}.tar"

        def load(machine):
            ctr = ("ctr", "--namespace=k8s.io", "images", "import", f"/state/{archive.name}")
            run("docker", "exec", self.container_of(machine), *ctr)

        with FileLock(self.folder / f"{stem}.lock"):
            if mark.exists() and mark.read_text() == identity:
                return
            try:
                save_image(tag, archive)
                with ThreadPoolExecutor() as pool:
                    list(pool.map(load, self.machines))
            finally:
                archive.unlink(missing_ok=True)
            mark.write_text(identity)

    def new_namespace(self, role_file=None, pod_security="restricted"):
        """Its kubeconfig has the rights of the Role in that file, or with no file those of the namespace's admin."""
        name = f"test-{secrets.token_hex(4)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": pod_security}}
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.kubectl("create", "--validate=false", "-f", "-", input=json.dumps(manifest))
        inside = f"--namespace={name}"
        role = "--clusterrole=admin"
        if role_file:
            made = self.kubectl(inside, "create", "-f", role_file, "--output=name").split()
            (role,) = (f"--role={each.partition('/')[2]}" for each in made if each.startswith("role."))
        self.kubectl(inside, "create", "serviceaccount", _ACCOUNT)
        self.kubectl(inside, "create", "rolebinding", _ACCOUNT, role, f"--serviceaccount={name}:{_ACCOUNT}")
        token = self.kubectl(inside, "create", "token", _ACCOUNT, "--duration=24h").strip()
        # Pods are refused until a controller has made this account.
        self.kubectl(inside, "wait", "--for=create", "serviceaccount/default")
        kubeconfig = self.folder / f"{name}.kubeconfig"
        write_kubeconfig(kubeconfig, server_of(self.admin_kubeconfig), name, token)
        return Namespace(name, kubeconfig)
