"""Runs on the tests' own Kubernetes, whose second machine has another clock."""

import contextlib
import json
import select
import socket
import socketserver
import subprocess
import threading
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from distlab.cluster.conditions import find_faketime
from distlab.lab.runner import Runner
from distlab.runtimes.kubernetes.api import ROLE_FILE
from distlab.runtimes.kubernetes.objects import RUN_LABEL
from support.images import python_image, ray_image, torch_image
from support.jobs import Project
from support.needs import require

ON_BOTH_MACHINES = {
    "maxSkew": 1,
    "topologyKey": "kubernetes.io/hostname",
    "whenUnsatisfiable": "DoNotSchedule",
    "labelSelector": {"matchLabels": {"app.kubernetes.io/managed-by": "distlab"}},
    "matchLabelKeys": [RUN_LABEL],
}
KINDS = "pods,jobs,persistentvolumeclaims,networkpolicies"


@cache
def with_faketime(base):
    require("libfaketime")
    tag = f"{base}-faketime"
    if subprocess.run(["docker", "image", "inspect", tag], capture_output=True).returncode:
        dockerfile = f"FROM {base}\nCOPY libfaketime.so.1 /usr/local/lib/faketime/\n"
        argv = [
            "docker",
            "build",
            "--quiet",
            "--network=none",
            "--tag",
            tag,
            "--file",
            "-",
            Path(find_faketime()).parent,
        ]
        subprocess.run(argv, input=dockerfile, text=True, capture_output=True, check=True)
    return tag


class Space:
    """A namespace in which the lab has only the Role that it ships, and a lab that uses it."""

    def __init__(self, cluster, pod_security="restricted"):
        self.cluster = cluster
        self.namespace = cluster.new_namespace(ROLE_FILE, pod_security)
        self.template = cluster.folder / f"{self.namespace.name}.template.yaml"
        self.set_template()
        self.variables = {"KUBECONFIG": str(self.namespace.kubeconfig), "DISTLAB_POD_TEMPLATE": str(self.template)}
        self.lab = Runner()

    def set_template(self, *others, **spec):
        pod = {"spec": {"topologySpreadConstraints": [ON_BOTH_MACHINES], **spec}}
        self.template.write_text("\n---\n".join(map(json.dumps, [pod, *others])))

    def template_with(self, folder, **variables):
        """The path of a copy of the template, in that folder, whose pods have these variables."""
        pod, *others = map(json.loads, self.template.read_text().split("\n---\n"))
        container = pod["spec"].setdefault("containers", [{}])[0]
        container["env"] = [{"name": name, "value": value} for name, value in variables.items()]
        (file := folder / "template.yaml").write_text("\n---\n".join(map(json.dumps, [pod, *others])))
        return str(file)

    def image(self, has_torch=False, has_ray=False):
        base = ray_image if has_ray else torch_image if has_torch else python_image
        self.cluster.load_image(tag := with_faketime(base()))
        return tag

    def kubectl(self, *words, input=None):
        return self.cluster.kubectl(f"--namespace={self.namespace.name}", *words, input=input)

    def objects(self, kinds=KINDS):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def objects_of(self, state, running_only=False):
        """Those of the labs that have this state folder, and any whose owner is gone."""
        objects = self.objects()
        others = {
            each["metadata"]["labels"][RUN_LABEL]
            for each in objects
            if each["kind"] == "Job" and not each["metadata"]["annotations"]["distlab/scratch"].startswith(f"{state}/")
        }
        wanted = self.running_pods() if running_only else objects
        return [each for each in wanted if each["metadata"]["labels"][RUN_LABEL] not in others]

    def running_pods(self):
        return [pod for pod in self.objects("pods") if pod["status"]["phase"] not in ("Succeeded", "Failed")]


class PodProject(Project):
    """A run takes the first of the namespaces whose policy allows it."""

    def __init__(self, spaces, tmp_path, monkeypatch, **defaults):
        super().__init__(None, tmp_path, "kubernetes", **defaults)
        self.spaces, self._monkeypatch = spaces, monkeypatch

    def image_without_faketime(self):
        self.spaces[0].cluster.load_image(python_image())
        return python_image()

    def run(self, source=None, *, has_torch=False, **options):
        has_torch, has_ray = has_torch or bool(options.get("warm")), "'launcher': 'ray'" in str(source)
        for space in self.spaces:
            for name, value in space.variables.items():
                self._monkeypatch.setenv(name, value)
            self.lab = space.lab
            run = super().run(source, **{"image": space.image(has_torch, has_ray), **options})
            if not any("not-allowed" in check.reason_codes for check in run.result.checks):
                break
        # The tests' cluster enforces no network policy, and every run there says so.
        run.result.notes = [note for note in run.result.notes if note.kind != "network-policy"]
        return run


class _Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self._target, self._lines = target, []

    def finish_request(self, near, _):
        with contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self._lines += [near, far]
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                (far if source is near else near).sendall(data)

    def drop_all(self):
        for line in self._lines:
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def relay_before(space):
    """Stands between the lab and the API server, as a load balancer does."""
    file = space.namespace.kubeconfig
    settings = json.loads(file.read_text())
    cluster = settings["clusters"][0]["cluster"]
    server = urlsplit(cluster["server"])
    with _Relay((server.hostname, server.port)) as relay:
        cluster |= {"server": f"https://127.0.0.1:{relay.server_address[1]}", "tls-server-name": server.hostname}
        file.write_text(json.dumps(settings))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
