"""Writes a scenario as YAML that loads back to an equal one."""

from __future__ import annotations

import io
import json
import os
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from distlab.base.paths import shorten
from distlab.scenario.model.document import document_of
from distlab.scenario.model.resolving import default_launcher, launcher_of_command
from distlab.scenario.model.scalars import is_always_text
from distlab.scenario.model.scenario import Scenario


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        is_simple = re.fullmatch(r"[\w./][\w./ =$-]*", text) and is_always_text(text)
        style = None if is_simple else "'" if "\\" in text and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def represent_items(self, items: list[Any]) -> Any:
        is_flat = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(list, _Representer.represent_items)


def dump_scenario(scenario: Scenario, *, relative_to: Path | None = None, brief: bool = False) -> str:
    """`brief` leaves out defaults. `relative_to` is the folder that the file will be in."""
    document = document_of(scenario, defaults=not brief)
    for name, job in scenario.jobs.items():
        written = document["jobs"][name]
        is_default = job.launcher == default_launcher(job, bool(scenario.warm))
        if launcher_of_command(job) and not scenario.matrix:
            # What is left out would be taken from the command's own options.
            document.setdefault("cluster", {})["nodes"] = scenario.cluster.nodes
            written["ranks_per_node"] = job.ranks_per_node
        # In a matrix it matters whether a launcher was chosen: one that was not follows each cell's `warm`.
        if not scenario.matrix and brief and is_default:
            written.pop("launcher", None)
        elif not scenario.matrix or "launcher" in written:
            document["jobs"][name] = {"launcher": job.launcher} | written
    if relative_to is not None:
        document["project"] = os.path.relpath(scenario.project, os.path.realpath(relative_to))
        if scenario.cluster.build is not None:
            document["cluster"]["build"] = shorten(scenario.cluster.build, scenario.project)
        if brief and document["project"] == ".":
            del document["project"]
    return _yaml(document)


def _yaml(document: dict[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.default_flow_style = False
    yaml.width = 1_000_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    # The reader tidies odd spaces away, so a value that really holds one needs escapes.
    everything = json.dumps(document, ensure_ascii=False)
    yaml.allow_unicode = everything.isprintable() and "\ufffd" not in everything
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()
