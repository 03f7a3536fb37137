"""What the cluster is made of, installed on first use: conda-forge's Kubernetes and Debian's containerd."""

import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from support.images import CACHE
from support.needs import program, require

from kubernetes_cluster.commands import run

VERSION = "1.34.3"
_FROM_CONDA = (
    *(f"kubernetes-{part}={VERSION}" for part in ("server", "node", "client")),
    *("etcd=3.4.16", "coredns=1.8.4", "cni-plugins=1.3.0"),
)
_FROM_DEBIAN = "containerd,runc,iproute2,catatonit"
MACHINE_IMAGE = "distlab-test-kubernetes:machine"
PAUSE_IMAGE = "distlab-test-kubernetes:pause"
_PATH = "PATH=/opt/kubernetes/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def install():
    require("docker", "openssl")
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        for part in [pool.submit(_make_images), pool.submit(kubernetes_programs)]:
            part.result()


def kubernetes_programs():
    """A folder that the machines mount, so that both share one copy in memory."""
    folder = CACHE / f"kubernetes-{VERSION}"
    with FileLock(CACHE / "kubernetes-programs.lock"):
        if not (folder / ".ready").exists():
            require("base-images")
            shutil.rmtree(folder, ignore_errors=True)
            run("micromamba", "create", "-qy", "--channel", "conda-forge", "--prefix", folder, *_FROM_CONDA)
            (folder / ".ready").touch()
    return folder


def _make_images():
    with FileLock(CACHE / "kubernetes-images.lock"):
        if all(run("docker", "images", "--quiet", tag) for tag in (MACHINE_IMAGE, PAUSE_IMAGE)):
            return
        require("base-images")
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            root = Path(folder, "root")
            _unpack_debian(root)
            _import(PAUSE_IMAGE, 'ENTRYPOINT ["/catatonit", "-P"]', "-C", root / "usr/bin", "catatonit")
            _import(MACHINE_IMAGE, f"ENV {_PATH}", "--exclude=./var/*/apt", "--exclude=./usr/share", "-C", root, ".")


def _unpack_debian(root):
    run(program("debootstrap"), "--variant=minbase", "--foreign", f"--include={_FROM_DEBIAN}", "bookworm", root)
    # The first stage downloads every package, and unpacks only the essential ones.
    for package in (root / "var/cache/apt/archives").glob("*.deb"):
        with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE) as files:
            run("tar", "-x", "--keep-directory-symlink", "-C", root, stdin=files.stdout)
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)


def _import(tag, setting, *files):
    with subprocess.Popen(["tar", "-c", *files], stdout=subprocess.PIPE) as tar:
        run("docker", "import", "-c", setting, "-", tag, stdin=tar.stdout)
    assert tar.returncode == 0
