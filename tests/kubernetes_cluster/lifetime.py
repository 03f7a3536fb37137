"""Brings a cluster up, and takes it down."""

import ipaddress
import json
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kubernetes_cluster.cluster import MACHINES, Cluster
from kubernetes_cluster.commands import CommandError, run
from kubernetes_cluster.credentials import make_credentials
from kubernetes_cluster.leftovers import claimed_name, default_folder_of, label_of
from kubernetes_cluster.programs import MACHINE_IMAGE, PAUSE_IMAGE, install, kubernetes_programs

CLOCK_OFFSETS = dict(zip(MACHINES, (0, 100_000), strict=True))
_START_LIMIT = 180
# A machine gives up SYS_TIME as soon as it has made its time namespace.
_CAPABILITIES = ("SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE", "SYSLOG", "SYS_TIME")


@contextmanager
def running_cluster(folder=None):
    """Other processes can use it through `Cluster.at(cluster.folder)`. Its programs' logs are in that folder."""
    install()
    with claimed_name() as name, ExitStack() as stack:
        cluster = Cluster(Path(folder or default_folder_of(name)).resolve(), name)
        cluster.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _start(cluster, stack)
        (cluster.folder / "name").write_text(name)
        stack.callback((cluster.folder / "name").unlink, missing_ok=True)
        yield cluster


def _start(cluster, stack):
    label = f"--label={label_of(cluster.name)}"
    run("docker", "network", "create", "--internal", label, cluster.name)
    run("docker", "volume", "create", label, cluster.name)
    # A copy, since a shell reads its script as it goes, and the checkout may change.
    shutil.copytree(Path(__file__).with_name("machine"), cluster.folder / "machine", dirs_exist_ok=True)
    clients = [stack.enter_context(_machine(cluster, each)) for each in MACHINES]

    def wait_for(what, look):
        deadline = time.monotonic() + _START_LIMIT
        while time.monotonic() < deadline and all(each.poll() is None for each in clients):
            with suppress(CommandError):
                if found := look(cluster):
                    return found
            time.sleep(0.25)
        raise RuntimeError(f"the cluster did not start, for want of {what}\n{_last_log_lines(cluster.folder)}")

    places = wait_for("its containers", _places)
    make_credentials(cluster.folder, places[0][0])
    for client, own, other in zip(clients, places, reversed(places), strict=True):
        print(*own, *other, places[0][0], file=client.stdin, flush=True)
    wait_for("containerd", lambda _: cluster.load_image(PAUSE_IMAGE) or True)
    wait_for("ready kubelets", lambda _: all((cluster.folder / f"{each}.ready").exists() for each in MACHINES))


@contextmanager
def _machine(cluster, machine):
    """The container ends with its standard input, and so with this process, however that ends."""
    (cluster.folder / f"{machine}.ready").unlink(missing_ok=True)
    argv = [
        *("docker", "run", "--interactive", "--rm", "--init", "--pull=never", f"--label={label_of(cluster.name)}"),
        *(f"--name={cluster.container_of(machine)}", f"--hostname={machine}", f"--network={cluster.name}"),
        *(f"--cap-add={each}" for each in _CAPABILITIES),
        *("--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined", "--cgroupns=private"),
        *("--device=/dev/kmsg:/dev/kmsg:r", "--tmpfs=/run:exec", "--volume=/var/lib", "--volume=/var/log"),
        *(f"--volume={cluster.name}:/volumes", f"--volume={cluster.folder}:/state"),
        f"--volume={kubernetes_programs()}:/opt/kubernetes:ro",
        *(MACHINE_IMAGE, "unshare", "--time", "--fork"),
        *(f"--{clock}={CLOCK_OFFSETS[machine]}" for clock in ("monotonic", "boottime")),
        *("setpriv", "--bounding-set=-sys_time", "--inh-caps=-sys_time", "bash", "/state/machine/boot.sh"),
    ]
    with (
        open(cluster.folder / f"{machine}.log", "w") as log,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True, start_new_session=True) as it,
    ):
        try:
            yield it
        finally:
            # A test may have paused it, and a fork of this process would hold its input open.
            with suppress(CommandError):
                run("docker", "kill", cluster.container_of(machine))


def _places(cluster):
    """Each machine's address and its pods' subnet, which is within the network's: the engine drops all else."""
    (network,) = json.loads(run("docker", "network", "inspect", cluster.name))
    found = {each["Name"]: ipaddress.ip_interface(each["IPv4Address"]) for each in network["Containers"].values()}
    if len(found) < len(MACHINES):
        return None
    interfaces = [found[cluster.container_of(each)] for each in MACHINES]
    _, *subnets = interfaces[0].network.subnets(prefixlen_diff=2)
    return [(interface.ip, subnet) for interface, subnet in zip(interfaces, subnets, strict=False)]


def _last_log_lines(folder):
    logs = sorted(folder.glob("*.log"))
    return "\n".join(f"{log.name}: {line}" for log in logs for line in log.read_text().splitlines()[-5:])
