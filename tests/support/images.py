"""Base images made without a container registry. The engine keeps them between test runs."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from distlab.base.caller import Caller
from distlab.runtimes.docker import engine
from filelock import FileLock
from support.needs import program, require

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distlab-tests"
_PATH = "PATH=/opt/conda/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NEEDLESS = ("var/cache/apt", "var/lib/apt", "usr/share/doc", "usr/share/locale", "usr/share/man", "include", "*.a")


def _run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def compose_program():
    require("docker", "compose")
    return program("docker-compose")


def _debian():
    folder, mark = CACHE / "debian", CACHE / "debian.done"
    with FileLock(CACHE / "debian.lock"):
        if not mark.exists():
            shutil.rmtree(folder, ignore_errors=True)
            # The first stage unpacks the essential packages, which is all that Python needs.
            _run(program("debootstrap"), "--variant=minbase", "--foreign", "bookworm", folder)
            for name in ("passwd", "group"):
                shutil.copy(folder / f"usr/share/base-passwd/{name}.master", folder / "etc" / name)
            mark.touch()
    return folder


def _image(name, *packages):
    """Debian's essential packages, and conda-forge's in /opt/conda."""
    tag = f"distlab-test-base:{name}"
    require("docker")
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"image-{name}.lock"), engine.connect(Caller.now()) as api:
        if api.images(tag):
            return tag
        require("base-images")
        with tempfile.TemporaryDirectory(dir=CACHE) as root:
            folders = ["-C", _debian(), "."]
            if packages:
                place = ("--prefix", f"{root}/opt/conda", "--relocate-prefix", "/opt/conda")
                _run("micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", *place, *packages)
                folders += ["-C", root, "./opt/conda"]
            argv = ["tar", "-c", *(f"--exclude={each}" for each in _NEEDLESS), *folders]
            with subprocess.Popen(argv, stdout=subprocess.PIPE) as tar:
                _run("docker", "import", "-c", f"ENV {_PATH}", "-", tag, stdin=tar.stdout)
            assert tar.returncode == 0
    return tag


def image_without_python():
    return _image("debian")


def python_image():
    """The oldest Python that a node may have, and no package but pip."""
    return _image("python", "python=3.10", "pip")


def torch_image():
    """conda-forge's CPU build of torch is a fifth of the size of the one with CUDA."""
    return _image("torch", "python=3.11", "pip", "numpy", "pytorch=*=cpu_generic*")


def ray_image():
    return _image("ray", "python=3.11", "ray-core")


if __name__ == "__main__":
    for build in (image_without_python, python_image):
        print(build())
