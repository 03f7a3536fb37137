"""The Docker engine behind a loopback TCP port, as if it were another machine's."""

import contextlib
import json
import os
import re
import socket
import threading

from support.needs import require


class RemoteEngine:
    """Records each container that is asked for, and lets a test change the request first."""

    def __init__(self):
        self.containers = []
        self.rewrite = lambda container: None
        self._engine = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock").removeprefix("unix://")
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def nodes(self):
        return {each["Hostname"]: each for each in self.containers if each.get("Hostname", "").startswith("node")}

    def host_paths(self):
        """What any container has asked for of the engine's own files."""
        configs = [container["HostConfig"] for container in self.containers]
        mounts = [mount for config in configs for mount in config.get("Mounts") or []]
        binds = [mount for mount in mounts if mount["Type"] == "bind" or "DriverConfig" in mount["VolumeOptions"]]
        return binds + [bind for config in configs for bind in config.get("Binds") or []]

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._forward, args=(self._server.accept()[0],), daemon=True).start()

    def _forward(self, client):
        with client, socket.socket(socket.AF_UNIX) as engine:
            engine.connect(self._engine)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=_pump, args=(engine, client, lambda data: data), daemon=True)
            replies.start()
            _pump(client, engine, lambda data: self._inspect(data, client))
            replies.join()

    def _inspect(self, data, client):
        if not re.match(rb"POST \S*/containers/create", data):
            return data
        head, _, body = data.partition(b"\r\n\r\n")
        length = re.search(rb"Content-Length: (\d+)", head)
        if missing := int(length[1]) - len(body):
            body += client.recv(missing, socket.MSG_WAITALL)
        self.containers.append(json.loads(body))
        self.rewrite(container := json.loads(body))
        body = json.dumps(container).encode()
        return head.replace(length[0], b"Content-Length: %d" % len(body)) + b"\r\n\r\n" + body


def _pump(source, target, change):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            target.sendall(change(data))
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def lose_callers_files(container):
    """A rewrite after which the engine finds its own /usr, and not the lab's working folder."""
    for mount in container["HostConfig"].get("Mounts") or []:
        if mount["Type"] == "bind" and "/distlab-" in mount["Source"]:
            mount["Source"] += "-on-another-machine"


@contextlib.contextmanager
def remote_engine(monkeypatch):
    require("docker")
    with contextlib.closing(RemoteEngine()) as engine, monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", engine.url)
        patch.setenv("no_proxy", "127.0.0.1")
        yield engine
