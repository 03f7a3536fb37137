"""The objects of some manifests, by kind and name."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.text import read_text
from distlab.scenario.loading.yaml_reader import read_untyped_documents
from distlab.scenario.model import limits
from distlab.scenario.model.pods import Gap
from distlab.scenario.model.problems import brief

_KINDS = (
    "Job",
    "JobSet",
    "PyTorchJob",
    "TrainJob",
    "TrainingRuntime",
    "ClusterTrainingRuntime",
    "List",
    "Service",
    "ConfigMap",
    "Secret",
    "PersistentVolumeClaim",
)
_BY_SPELLING = {kind.lower(): kind for kind in _KINDS}


def is_manifest(text: str, shown: str) -> bool:
    if not re.search(r"\b(apiVersion|kind)\b", text):
        return False
    maps = [each for each, _ in read_untyped_documents(text, shown) if isinstance(each, dict)]
    return any(each.keys() & {"apiVersion", "kind"} and not each.keys() & {"jobs", "manifest"} for each in maps)


def read_objects(files: Iterable[tuple[Path, Path]]) -> list[Entry]:
    """Takes each file with the name under which errors show it."""
    documents = (
        Entry(value, (), origins)
        for file, shown in files
        for value, origins in read_untyped_documents(read_text(file, limits.FILE_BYTES), str(shown))
    )
    return [each for document in documents for each in _unwrapped(document)]


def _unwrapped(document: Entry) -> Iterator[Entry]:
    if not isinstance(document.value, dict):
        document.refuse("each document of a manifest is a map with `apiVersion` and `kind`")
    kind = document["kind"].required().text()
    if kind not in _KINDS and (meant := _BY_SPELLING.get(unicodedata.normalize("NFKC", kind).lower().strip(". "))):
        document["kind"].refuse(f"unknown kind {brief(kind)}; did you mean {meant!r}?")
    if kind.endswith("List"):
        for item in document["items"]:
            yield from _unwrapped(item)
    else:
        yield document


class Manifest:
    """The objects around one job, and what the lab has to say about those that it cannot imitate."""

    def __init__(self, objects: list[Entry], job: Entry) -> None:
        self.job = job
        self.namespace = job["metadata"]["namespace"].host_name() if job["metadata"]["namespace"] else self._implied()
        # One that names no namespace goes wherever the file is applied.
        own = job["metadata"]["namespace"].text()
        self._objects = [each for each in objects if not own or each["metadata"]["namespace"].text(own) == own]
        self.gaps: dict[str, Gap] = {}
        self.new_claims: set[str] = set()
        """Those that the operator makes for this job, and so are empty on a real cluster too."""

    def _implied(self) -> str:
        """The namespace in a full name that the job gives to one of its pods, or else the default one."""
        found = re.search(rf"\b{re.escape(self.name)}-[-.\w]*?\.([-a-z0-9]+)\.svc\b", str(self.job.value))
        return found[1] if found else "default"

    @property
    def name(self) -> str:
        metadata = self.job["metadata"]
        if not metadata["name"] and metadata["generateName"]:
            prefix = metadata["generateName"]
            return Entry(f"{prefix.text()}x7k2p", prefix.keys, prefix.origins).host_name()
        return metadata["name"].host_name()

    def of_kind(self, kind: str) -> list[Entry]:
        return [each for each in self._objects if each["kind"].text() == kind]

    def find(self, kind: str, name: str) -> Entry | None:
        return next((each for each in self.of_kind(kind)[::-1] if each["metadata"]["name"].text() == name), None)

    def note_gap(self, entry: Entry, message: str, *signs: str, **traits: bool) -> None:
        """Each pod, and each template, may come upon the same one."""
        earlier = self.gaps.get(message) or Gap.model_validate({"message": f"{entry.place}: {message}", **traits})
        self.gaps[message] = earlier.model_copy(update={"signs": list(dict.fromkeys([*earlier.signs, *signs]))})

    def note_other_fields(self, entry: Entry, known: str) -> None:
        """`known` are those that are imitated, and those that change nothing for a running job."""
        for other in entry.other_fields(known):
            self.note_gap(other, f"`{other.field}` is not imitated")
