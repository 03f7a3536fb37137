"""Finds a scenario, applies overrides, and refuses it with a file and a line if anything in it is wrong."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distlab.base.caller import Caller, expand_home
from distlab.base.errors import ScenarioError
from distlab.scenario.loading.bundled import bundled_scenarios
from distlab.scenario.loading.cross_checks import cross_check
from distlab.scenario.loading.folders import check_folders
from distlab.scenario.loading.manifests.objects import is_manifest
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.loading.text import read_text
from distlab.scenario.loading.yaml_reader import read_document
from distlab.scenario.matrix import blame_axis, build_cells, with_values
from distlab.scenario.model import limits
from distlab.scenario.model.document import Document, document_of, plain
from distlab.scenario.model.problems import Origins, Problem, brief, nearest
from distlab.scenario.model.registry import LAUNCHERS, traits_of
from distlab.scenario.model.resolving import resolve
from distlab.scenario.model.scenario import Scenario


def find_scenario(name: str | Path, caller: Caller) -> Path:
    """The file that `name` means: itself, a folder's scenario.yaml, or a bundled scenario."""
    path = caller.path(name)
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    for file in (path / "scenario.yaml", path / "scenario.yml"):
        if os.path.isfile(file):
            return file
    bundled = bundled_scenarios()
    if (typed := Path(name).as_posix()) in bundled:
        return bundled[typed]
    if os.path.isdir(path):
        inside = ", ".join(sorted(file.name for file in path.glob("*.scenario.yaml")))
        advice = f"name one of {inside}" if inside else "`distlab init` writes one"
        raise ScenarioError(f"{name}: this folder has no scenario.yaml; {advice}")
    beside = [str(caller.shorten(file)) for file in path.parent.glob("*.y*ml")] if os.path.isdir(path.parent) else []
    close = nearest(name, [*bundled, *beside])
    advice = f"did you mean {close!r}?" if close else "`distlab list` shows the bundled ones"
    raise ScenarioError(f"{name}: no such scenario file, folder or bundled name; {advice}")


def load_scenario(
    source: str | Path | dict[str, Any] | Scenario | None,
    overrides: Overrides | None = None,
    *,
    base: Path | None = None,
    caller: Caller | None = None,
) -> Scenario:
    """A fully resolved scenario, every cell of which is valid. Raises ScenarioError otherwise.

    `base`, by default the caller's folder, is what a relative source or a source that is no file counts from.
    """
    overrides, caller = overrides or Overrides(), caller or Caller.now()
    folder = caller.path(base or ".")
    origins, is_a_manifest = Origins(), False
    if isinstance(source, str | Path):
        file = find_scenario(folder / source if base and os.path.exists(folder / source) else source, caller)
        shown = caller.shorten(file)
        text = _text_of(file, shown, limits.FILE_BYTES)
        is_a_manifest = is_manifest(text, str(shown))
        document, origins = ({"manifest": str(file)}, Origins(str(shown))) if is_a_manifest else _parsed(text, shown)
        folder = file.parent
    with _explained(origins):
        if source is None:
            document = {"jobs": {"main": {}}}
        elif isinstance(source, Scenario):
            document = document_of(source)
        elif not isinstance(source, str | Path):
            document = _require_map(plain(source))
        if document.get("manifest") is not None:
            from distlab.scenario.loading.manifests.expanding import expand_manifest

            expand_manifest(document, overrides, origins, folder, caller, finds_project=is_a_manifest)
        # A loaded scenario has its derived settings already, and its document omits those that equal a default.
        if not isinstance(source, Scenario) or any(
            key.endswith((".command", ".launcher")) for key in overrides.replace
        ):
            _preprocess(document, overrides, origins, folder, caller.home)
        overrides.apply(document, origins)
        if source is None and _lacks_command(document):
            raise Problem("nothing to run: name a scenario, or give a command after --")
        _locate_projects(document, folder, caller.home)
        _expand_builds(document, caller.home)
        scenario = _resolve_with_matrix(document)
        for cell in build_cells(scenario):
            try:
                cross_check(cell.scenario)
                check_folders(cell.scenario, caller.home)
            except Problem as problem:
                raise blame_axis(problem, scenario, cell.name, cell.values) from None
        return scenario


def load_stored(path: Path) -> Scenario:
    """A run folder's scenario. Its project need not exist any more."""
    file = path / "scenario.yaml" if path.is_dir() else path
    document, origins = _parsed(_text_of(file, file, limits.STORED_FILE_BYTES), file)
    with _explained(origins):
        return resolve(document, is_stored=True)


@contextmanager
def _explained(origins: Origins) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise ScenarioError(origins.explain(problem)) from None


def _text_of(file: Path, shown: Path, limit_bytes: int) -> str:
    if file.suffix in (".py", ".sh", ".sbatch"):
        raise ScenarioError(f"{shown}: a script is not a scenario; put the command that runs it after --")
    return read_text(file, limit_bytes)


def _parsed(text: str, shown: Path) -> tuple[Document, Origins]:
    document, origins = read_document(text, str(shown))
    with _explained(origins):
        return _require_map(document), origins


def _require_map(document: Any) -> Document:
    if not isinstance(document, dict):
        found = "this one is empty" if document is None else f"this is {brief(document)}"
        raise Problem(f"a scenario is a map with at least the key 'jobs', but {found}")
    return document


def _lacks_command(document: Document) -> bool:
    jobs = document.get("jobs")
    job = jobs.get("main") if isinstance(jobs, dict) else None
    return isinstance(job, dict) and "command" not in job and "matrix" not in document


def _preprocess(document: Document, overrides: Overrides, origins: Origins, folder: Path, home: str) -> None:
    for derive in filter(None, (traits_of(name).derive_settings for name in LAUNCHERS)):
        preview = plain(document)
        overrides.apply(preview, origins)
        project = _project(preview.get("project"), folder, home, "project")
        if derived := derive(preview, Path(project), home):
            derived.apply(document, origins)


def _locate_projects(document: Document, folder: Path, home: str) -> None:
    document["project"] = _project(document.get("project"), folder, home, "project")
    matrix = document.get("matrix")
    if isinstance(matrix, dict) and "project" in matrix:
        given = matrix["project"] if isinstance(matrix["project"], list) else [matrix["project"]]
        matrix["project"] = [_project(one, folder, home, "matrix", "project", at) for at, one in enumerate(given)]


def _expand_builds(document: Document, home: str) -> None:
    """`~` in `cluster.build`, wherever the document or its matrix gives one."""
    matrix = document.get("matrix")
    axes = {axis: v if isinstance(v, list) else [v] for axis, v in matrix.items()} if isinstance(matrix, dict) else {}
    for cluster in (document.get("cluster"), *axes.get("cluster", [])):
        if isinstance(cluster, dict) and isinstance(cluster.get("build"), str):
            cluster["build"] = expand_home(cluster["build"], home)
    if builds := axes.get("cluster.build"):
        document["matrix"]["cluster.build"] = [expand_home(b, home) if isinstance(b, str) else b for b in builds]


def _project(given: object, folder: Path, home: str, *keys: str | int) -> str:
    if given is not None and (not isinstance(given, str) or "\0" in given):
        raise Problem(f"expected a folder's path, not {brief(given)}", *keys)
    project = os.path.realpath(folder / expand_home(given or ".", home))
    if not os.path.isdir(project):
        raise Problem(f"{project} {'is not a folder' if os.path.exists(project) else 'does not exist'}", *keys)
    return project


def _resolve_with_matrix(document: Document) -> Scenario:
    """A key that only the matrix gives, such as a job's command, takes its first value outside the cells."""
    try:
        return resolve(document)
    except Problem as problem:
        matrix = document.get("matrix")
        if not isinstance(matrix, dict) or problem.keys[:1] == ("matrix",):
            raise
        first = {axis: values[0] for axis, values in matrix.items() if values and isinstance(values, list)}
        try:
            return resolve(with_values(document, first))
        except Problem:
            raise problem from None
