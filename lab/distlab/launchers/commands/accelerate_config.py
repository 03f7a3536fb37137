"""The file of `accelerate launch --config_file`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML, MappingNode, ScalarNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from distlab.base.errors import ScenarioError
from distlab.scenario.loading.text import read_text
from distlab.scenario.model import limits
from distlab.scenario.model.problems import brief


@dataclass(frozen=True)
class AccelerateConfig:
    strategy: str | None = None
    machines: int | None = None
    processes: int | None = None


def read_accelerate_config(path: Path, shown: str) -> AccelerateConfig:
    """Raises ScenarioError with the line that cannot be read. A file that is not there may be an image's."""
    if not os.path.isfile(path):
        return AccelerateConfig()
    text = read_text(path, limits.FILE_BYTES)
    try:
        # A scenario's reader would refuse a key that is given twice, which Accelerate allows.
        root = YAML(typ="safe", pure=True).compose(text.replace("\t", " ") if path.suffix == ".json" else text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ScenarioError(f"{shown}:{line}: not valid YAML: {error.problem}") from None
    except (YAMLError, AssertionError, ValueError, OverflowError, RecursionError) as error:
        raise ScenarioError(f"{shown}:1: not valid YAML: {brief(str(error))}") from None
    if not isinstance(root, MappingNode):
        raise ScenarioError(f"{shown}:1: expected Accelerate's settings, such as `distributed_type: MULTI_GPU`")
    settings = {key.value: each for key, each in root.value if isinstance(key, ScalarNode)}
    strategy = str(settings["distributed_type"].value) if "distributed_type" in settings else None
    return AccelerateConfig(strategy, _count(settings.get("num_machines")), _count(settings.get("num_processes")))


def _count(node: ScalarNode | None) -> int | None:
    """None for what leaves it to the command line, as -1 does."""
    return int(node.value) if node and re.fullmatch(r"[1-9][0-9]{0,8}", str(node.value)) else None
