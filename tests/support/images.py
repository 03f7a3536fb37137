"""Base images and a current Compose, made without a container registry and kept between test runs."""

import os
import shutil
import subprocess
from pathlib import Path

from distlab.runtimes.docker import engine
from docker.errors import NotFound
from filelock import FileLock

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distlab-tests"
_PATH = "PATH=/opt/conda/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NEEDLESS = ("var/cache/apt", "var/lib/apt", "usr/share/doc", "usr/share/locale", "usr/share/man", "include", "*.a")


def _cached(name, make):
    """A folder that `make` fills once, however many test processes ask for it."""
    folder, mark = CACHE / name, CACHE / f"{name}.done"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not mark.exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            mark.touch()
    return folder


def _run(*argv):
    assert shutil.which(argv[0]), f"these tests need {argv[0]}"
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def _conda(folder, *arguments):
    _run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, "--channel", "conda-forge", *arguments)


def compose_program():
    return _cached("compose", lambda folder: _conda(folder, "docker-compose")) / "bin/docker-compose"


def _bootstrap(folder):
    # The first stage unpacks the essential packages, which is all that Python needs, in a third of the time.
    _run("debootstrap", "--variant=minbase", "--foreign", "bookworm", folder)
    for name in ("passwd", "group"):
        shutil.copy(folder / f"usr/share/base-passwd/{name}.master", folder / "etc" / name)


def _image(name, *packages):
    """Debian's essential packages, and conda-forge's in /opt/conda."""
    tag = f"distlab-test-base:{name}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"image-{name}.lock"), engine.connect() as api:
        try:
            api.inspect_image(tag)
        except NotFound:
            folders = ["-C", _cached("debian", _bootstrap), "."]
            if packages:
                place = ("--relocate-prefix", "/opt/conda")
                root = _cached(name, lambda folder: _conda(folder / "opt/conda", *place, *packages))
                folders += ["-C", root, "./opt/conda"]
            argv = ["tar", "-c", *(f"--exclude={each}" for each in _NEEDLESS), *folders]
            with subprocess.Popen(argv, stdout=subprocess.PIPE) as tar:
                subprocess.run(["docker", "import", "-c", f"ENV {_PATH}", "-", tag], stdin=tar.stdout, check=True)
            assert tar.returncode == 0
    return tag


def image_without_python():
    return _image("debian")


def python_image():
    """The oldest Python that a node may have, which is not the one that the tests run on."""
    return _image("python", "python=3.10")


def torch_image():
    """conda-forge's CPU build of torch is a tenth of the size of the one with CUDA."""
    return _image("torch", "python=3.11", "pip", "numpy", "pytorch=*=cpu_generic*")
