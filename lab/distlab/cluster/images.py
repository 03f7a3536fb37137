"""Which image a scenario's nodes run in, and what changes when they do."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.base.paths import is_within
from distlab.runtimes.base import Build, Disk, System, Unable, is_environment
from distlab.scenario.loading.bundled import bundled_folder
from distlab.scenario.model.conditions import ClockSkew
from distlab.scenario.model.scenario import Scenario

_COPY_LIMIT_GB = 10
_REQUIREMENT = re.compile(r"([^;]+);.*\bextra == ['\"]([^'\"]+)")


def image_source(scenario: Scenario, run_folders: tuple[str, ...] = ()) -> str | Build | None:
    """The context is as under `docker build FOLDER`, or under `docker build -f FILE .` in the project."""
    if (path := scenario.cluster.build) is None:
        return scenario.cluster.image
    if os.path.isdir(path):
        return Build(f"{path}/Dockerfile", path, left_out=run_folders)
    context = scenario.project if is_within(path, scenario.project) else os.path.dirname(path)
    return Build(path, context, left_out=run_folders)


def bundled_build(scenario: Scenario) -> Build | None:
    """For a scenario that ships with the lab: the lab's own Dockerfile, with the packages of its extra."""
    from importlib.metadata import requires

    project, bundled = Path(scenario.project), bundled_folder("scenarios").resolve()
    if bundled not in project.parents:
        return None
    extra = project.relative_to(bundled).parts[0]
    matches = filter(None, map(_REQUIREMENT.match, requires("distlab") or []))
    packages = " ".join(sorted({match[1].replace(" ", "") for match in matches if match[2] == extra}))
    folder = str(bundled_folder("compose"))
    return Build(f"{folder}/Dockerfile", folder, (("PACKAGES", packages),) if packages else ())


def fit_to_image(scenario: Scenario, system: System, disks: tuple[Disk, ...], caller: Caller) -> tuple[Disk, ...]:
    """The disks as they are to be copied. Raises LabError if the scenario cannot run in the image."""
    if scenario.cluster.conditions_of(ClockSkew) and system.faketime is None:
        raise Unable("clock-skew needs libfaketime in the image; add `RUN apt-get install -y libfaketime` to it")
    fitted, sizes = [], Counter[str]()
    for disk in disks:
        if covered := next((path for path in (system.python, *system.libraries) if is_within(path, disk.path)), None):
            if disk != Disk(caller.home_in_nodes):
                raise LabError(f"the nodes' {disk.path} would cover the image's {covered}; move one of the two")
            # The image keeps its Python in the home folder, which is then the image's, and private all the same.
            continue
        if disk.seed:
            inner = [os.path.relpath(other.path, disk.path) for other in disks if other is not disk]
            copies = 1 if disk.shared else scenario.cluster.nodes
            disk = dataclasses.replace(
                disk,
                hidden=(
                    *disk.hidden,
                    *_weigh(disk.seed, [*disk.hidden, *inner], copies, sizes, _copy_limit_gb(caller)),
                ),
            )
        fitted.append(disk)
    return tuple(fitted)


def _weigh(seed: str, left_out: Collection[str], copies: int, sizes: Counter[str], limit: float) -> list[str]:
    """Adds what is to be copied to `sizes`, and returns the Python environments, which are not."""
    total = sizes.total()
    skipped = {os.path.join(seed, path) for path in left_out}
    environments = []
    for parent, folders, files in os.walk(seed):
        paths = [path for name in sorted(folders) if (path := os.path.join(parent, name)) not in skipped]
        environments += [path for path in paths if is_environment(path)]
        folders[:] = [os.path.basename(path) for path in paths if path not in environments]
        for path in (os.path.join(parent, name) for name in files):
            if path not in skipped and not os.path.islink(path) and os.path.isfile(path):
                size = os.path.getsize(path) * copies
                sizes[os.path.join(seed, path[len(seed) :].lstrip("/").partition("/")[0])] += size
                total += size
            if total > limit * 1e9:
                raise LabError(
                    f"with an image, files are copied to each node, and these come to more than {limit:g} GB, "
                    f"most of it in {sizes.most_common(1)[0][0]}. Leave that out with --hide, "
                    "copy it only once with --shared, or raise DISTLAB_COPY_LIMIT_GB"
                )
    return [os.path.relpath(path, seed) for path in environments]


def _copy_limit_gb(caller: Caller) -> float:
    text = caller.variables.get("DISTLAB_COPY_LIMIT_GB", "").strip()
    try:
        return float(text or _COPY_LIMIT_GB)
    except ValueError:
        raise LabError(f"DISTLAB_COPY_LIMIT_GB must be a number, not {text!r}") from None


def with_callers_arguments(source: str | Build, caller: Caller) -> str | Build:
    if isinstance(source, str):
        return source
    return dataclasses.replace(source, arguments=tuple((dict(source.arguments) | _build_arguments(caller)).items()))


def _build_arguments(caller: Caller) -> dict[str, str]:
    try:
        words = shlex.split(caller.variables.get("DISTLAB_BUILD_ARGS", ""))
    except ValueError:
        raise LabError("DISTLAB_BUILD_ARGS has a quote that is never closed") from None
    if not all("=" in word[1:] for word in words):
        raise LabError("DISTLAB_BUILD_ARGS must hold only NAME=VALUE pairs; quote a value that has spaces")
    return dict(word.split("=", 1) for word in words)
