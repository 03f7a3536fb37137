"""The Compose files of the bundled scenarios. `python -m distlab.compose.bundled` writes them again."""

from __future__ import annotations

from pathlib import Path

from distlab.base.caller import Caller
from distlab.cluster.images import bundled_build
from distlab.compose.document import Setting
from distlab.compose.export import render
from distlab.scenario.loading.bundled import bundled_folder, bundled_scenarios
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.matrix import cells


def bundled_files() -> dict[Path, str]:
    """Each file's text by its path. They name nothing of this machine's, and build on the Dockerfile beside them."""
    folder, files = bundled_folder("compose"), {}
    for name, file in bundled_scenarios().items():
        if "/" in name:
            continue
        cell = cells(load_scenario(file))[0]
        build = bundled_build(cell.scenario)
        if build and not any(job.traits.fixes_shape or job.traits.needs_lab for job in cell.scenario.jobs.values()):
            setting = Setting(str(folder), build, "/project", "/root")
            files[folder / f"{name}.yaml"] = render(cell.scenario, setting, Caller.now(), cell.name)
    return files


if __name__ == "__main__":
    for path, text in bundled_files().items():
        path.write_text(text, encoding="utf-8")
