"""Pulls and builds images, through the `docker` command: only it speaks BuildKit, which many Dockerfiles need."""

from __future__ import annotations

import collections
import contextlib
import fnmatch
import hashlib
import os
import stat
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from docker.errors import APIError, NotFound
from docker.utils.build import PatternMatcher

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.runtimes.base import Build, is_environment
from distlab.runtimes.docker.dockerfile import base_images, copied_names

_REPOSITORY = "distlab-build"
_OWN_NAME = ".distlab.Dockerfile"
_LINES_SHOWN = 15


def find_or_pull(api: Any, name: str, tell: Callable[[str], None]) -> dict[str, Any]:
    with contextlib.suppress(NotFound):
        return dict(api.inspect_image(name))
    tell(f"pulling {name}")
    _docker(api.caller, ["pull", "--", name], f"the engine has no image {name}, and could not pull it")
    return dict(api.inspect_image(name))


def find_or_build(api: Any, build: Build, tell: Callable[[str], None]) -> dict[str, Any]:
    """An image is named after all that went into it, so it is built again only if some of that has changed."""
    try:
        text = Path(build.dockerfile).read_text(encoding="utf-8-sig", errors="surrogateescape")
        arguments = dict(build.arguments)
        bases = [_details(api, base) for base in base_images(text, arguments)]
        has_triggers = any((base.get("Config") or {}).get("OnBuild") for base in bases)
        files = list(_context(build, ["*"] if has_triggers else copied_names(text)))
        content = _digest(build.context, files)
    except OSError as error:
        raise LabError(f"cannot read {error.filename} for the build: {error.strerror}") from None

    def tag() -> str:
        base_ids = [_details(api, base).get("Id") for base in base_images(text, arguments)]
        key = ascii([text, sorted(arguments.items()), base_ids, content])
        return f"{_REPOSITORY}:{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    if details := _details(api, name := tag()):
        return details
    tell(f"building {build.dockerfile}")
    with tempfile.TemporaryFile() as archive:
        _pack(archive, build, files)
        flags = [f"--build-arg={key}={value}" for key, value in arguments.items()]
        command = ["build", "--force-rm", f"--tag={name}", f"--file={_OWN_NAME}", *flags, "-"]
        _docker(api.caller, command, f"{build.dockerfile} did not build", archive)
    # The build may have pulled its base, which the next run will then find.
    api.tag(name, *tag().split(":"))
    return dict(api.inspect_image(name))


def _details(api: Any, name: str) -> dict[str, Any]:
    """Empty if the engine has no such image. A FROM line may also name an earlier stage."""
    with contextlib.suppress(APIError):
        return dict(api.inspect_image(name)) if name else {}
    return {}


def _context(build: Build, names: list[str]) -> Iterator[str]:
    """The paths to send. A Dockerfile that copies only requirements.txt costs nothing beside a data set."""
    ignore_files = [Path(f"{build.dockerfile}.dockerignore"), Path(build.context, ".dockerignore")]
    text = next((file.read_text("utf-8-sig", "surrogateescape") for file in ignore_files if file.is_file()), "")
    patterns = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    matcher = PatternMatcher(patterns)
    has_exceptions = any(pattern.startswith("!") for pattern in patterns)

    def walk(relative: str) -> Iterator[str]:
        path = os.path.join(build.context, relative)
        if path in build.left_out or os.path.basename(path) in (".distlab", "__pycache__") or is_environment(path):
            return
        if not (is_ignored := matcher.matches(relative)):  # type: ignore[arg-type]
            yield relative
        if stat.S_ISDIR(os.lstat(path).st_mode) and (has_exceptions or not is_ignored):
            with contextlib.suppress(*([PermissionError] if is_ignored else [])):
                for name in sorted(os.listdir(path)):
                    yield from walk(f"{relative}/{name}")

    everything = sorted(os.listdir(build.context))
    tops = [top for top in everything if any(top == name or fnmatch.fnmatchcase(top, name) for name in names)]
    paths = [path for top in tops for path in walk(top)]
    # A link may lead anywhere in the context.
    has_links = any(os.path.islink(os.path.join(build.context, path)) for path in paths)
    yield from (path for top in everything for path in walk(top)) if has_links else paths


def _digest(context: str, files: list[str]) -> str:
    digest = hashlib.sha256()
    for relative in files:
        path = os.path.join(context, relative)
        status = os.lstat(path)
        is_file, link = stat.S_ISREG(status.st_mode), os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        digest.update(ascii([relative, status.st_mode, is_file and status.st_size, link]).encode())
        if is_file:
            with open(path, "rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
    return digest.hexdigest()


def _pack(archive: IO[bytes], build: Build, files: list[str]) -> None:
    # The command knows an archive by its first two blocks, which in the default format hold no whole header.
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(os.path.realpath(build.dockerfile), _OWN_NAME)
        for relative in files:
            # The ignore file has been applied already.
            if relative != ".dockerignore":
                tar.add(os.path.join(build.context, relative), relative, recursive=False)
    archive.seek(0)


def _docker(caller: Caller, arguments: list[str], failure: str, stdin: IO[bytes] | None = None) -> None:
    try:
        done = subprocess.run(
            ["docker", *arguments],
            stdin=stdin or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=caller.variables,
        )
    except FileNotFoundError:
        raise LabError(f"{failure}: that needs the `docker` command, which is not on the PATH") from None
    if done.returncode:
        lines = filter(str.strip, done.stdout.decode(errors="replace").splitlines())
        raise LabError("\n".join([f"{failure}:", *collections.deque(lines, _LINES_SHOWN)]))
