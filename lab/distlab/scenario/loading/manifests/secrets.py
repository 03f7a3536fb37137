"""What ConfigMaps and Secrets hold. A scenario only refers to a Secret's values, which are read for each run."""

from __future__ import annotations

import base64
import os
from pathlib import Path

from distlab.base.errors import ScenarioError
from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.manifests.objects import Manifest, read_objects
from distlab.scenario.model.pods import Content
from distlab.scenario.model.scenario import Scenario


def contents_of(manifest: Manifest, kind: str, name: str) -> dict[str, Content] | None:
    """Each key of a ConfigMap or a Secret. None if the manifest does not hold it."""
    if (found := manifest.find(kind, name)) is None:
        return None
    if kind == "Secret":
        return {key: Content(secret=f"{name}/{key}") for key in _secret_data(found)}
    for key, entry in found["binaryData"].items():
        manifest.note_gap(entry, f"the binary key {key} of the ConfigMap {name} is left out", key)
    return {key: Content(text=text) for key, text in found["data"].text_map().items()}


def _secret_data(secret: Entry) -> dict[str, str]:
    for part in (secret["data"], secret["stringData"]):
        if isinstance(part.value, str):
            part.refuse("expected a map of keys and values")
    return {key: _decoded(entry) for key, entry in secret["data"].items()} | secret["stringData"].text_map()


def _decoded(entry: Entry) -> str:
    try:
        return os.fsdecode(base64.b64decode("".join(entry.text().split()), validate=True))
    except ValueError:
        entry.refuse("is not base64; put plain text under `stringData`")


def secret_values(scenario: Scenario) -> dict[str, str]:
    """By NAME/KEY, for those that the pods use. Raises ScenarioError if the manifests no longer hold one."""
    pods = scenario.cluster.pods
    if pods is None or not (wanted := pods.secrets):
        return {}
    values = {
        f"{secret['metadata']['name'].text()}/{key}": value
        for secret in read_objects((Path(scenario.project, file), Path(file)) for file in pods.files)
        if secret["kind"].text() == "Secret"
        for key, value in _secret_data(secret).items()
    }
    if lost := sorted(wanted - values.keys()):
        raise ScenarioError(f"{', '.join(pods.files)}: the Secret's key {lost[0]} is gone; run the manifest again")
    return {name: values[name] for name in wanted}
