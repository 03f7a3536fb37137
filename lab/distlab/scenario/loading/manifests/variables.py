"""A container's variables: `envFrom`, `env` with the downward API, and then the operator's."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator

from distlab.scenario.loading.manifests.drafts import ContainerTemplate, DraftPod
from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.manifests.objects import Manifest
from distlab.scenario.loading.manifests.secrets import contents_of
from distlab.scenario.model.pods import Content, Variable, literal

_ADDRESSES = ("status.podIP", "status.podIPs", "status.hostIP", "status.hostIPs")
_STAND_IN = "not-in-the-manifest"


class PodVariables:
    def __init__(self, manifest: Manifest, pod: DraftPod, given: set[str]) -> None:
        """`given` names the variables that the user sets for the run."""
        self._manifest, self._pod, self._given = manifest, pod, given

    def of(self, container: ContainerTemplate) -> list[Variable]:
        own = [each for source in container.entry["envFrom"] for each in self._imported(source)]
        own += filter(None, (self._declared(entry, container) for entry in container.env))
        named = {entry["name"].text() for entry in container.env}
        added = {name: value for name, value in self._pod.index_variable.items() if name not in named}
        added |= self._pod.variables if container is self._pod.template.main else {}
        return own + [Variable(name=name, text=literal(value)) for name, value in added.items()]

    def _imported(self, source: Entry) -> Iterator[Variable]:
        source.other_fields("prefix configMapRef secretRef")
        kind, reference = (
            ("Secret", source["secretRef"]) if source["secretRef"] else ("ConfigMap", source["configMapRef"])
        )
        name = reference["name"].required().text()
        contents = contents_of(self._manifest, kind, name)
        if contents is None and not reference["optional"].is_on():
            message = f"the {kind} {name} is not in the manifest, so its variables are unset; add it, or pass --env"
            self._manifest.note_gap(reference, message, "KeyError", "unbound variable", "parameter not set")
        for key, content in (contents or {}).items():
            yield _variable(reference, source["prefix"].text() + key, content)

    def _declared(self, entry: Entry, container: ContainerTemplate) -> Variable | None:
        self._manifest.note_other_fields(entry, "name value valueFrom")
        name, source = entry["name"].required().text(), entry["valueFrom"]
        content: Content | None = None
        if not source:
            return _variable(entry, name, Content()).model_copy(update={"text": entry["value"].text()})
        if source["fieldRef"]:
            if (path := source["fieldRef"]["fieldPath"]).text() in _ADDRESSES:
                return _variable(entry, name, Content()).model_copy(update={"is_address": True})
            content = Content(text=self._field(path))
        elif source["resourceFieldRef"]:
            content = self._resource(source["resourceFieldRef"], container, name)
        elif source["configMapKeyRef"]:
            content = self._key("ConfigMap", source["configMapKeyRef"], name)
        elif source["secretKeyRef"]:
            content = self._key("Secret", source["secretKeyRef"], name)
        else:
            source.other_fields("fieldRef resourceFieldRef configMapKeyRef secretKeyRef")
            self._manifest.note_gap(source, f"{name} is unset, as its source is not imitated", name)
        return _variable(entry, name, content) if content else None

    def _field(self, path: Entry) -> str:
        pod, manifest = self._pod, self._manifest
        if mark := re.fullmatch(r"metadata\.(labels|annotations)\['(.+)'\]", path.text()):
            if mark[2].endswith(("restart-attempt", "failure-count", "-uid")):
                manifest.note_gap(path, f"{mark[2]} is not kept up to date")
            return (pod.labels if mark[1] == "labels" else pod.annotations).get(mark[2], "")
        fields = {
            "metadata.name": pod.name,
            "metadata.namespace": manifest.namespace,
            "metadata.uid": str(uuid.uuid5(uuid.NAMESPACE_DNS, pod.name)),
            "spec.nodeName": f"machine-of-{pod.hostname}",
            "spec.serviceAccountName": pod.template.spec["serviceAccountName"].text("default"),
        }
        return fields[path.choice([*fields, *_ADDRESSES], "")]

    def _resource(self, reference: Entry, container: ContainerTemplate, name: str) -> Content | None:
        part, _, resource = reference["resource"].required().text().partition(".")
        limit = container.resources["limits"][resource]
        if part == "limits" and not limit:
            self._manifest.note_gap(reference, f"{name} is unset, as it would be what the whole machine has", name)
            return None
        return Content(text=str(container.amount(resource, first=part).quantity(reference["divisor"])))

    def _key(self, kind: str, reference: Entry, name: str) -> Content | None:
        holder, key = reference["name"].required().text(), reference["key"].required().text()
        contents = contents_of(self._manifest, kind, holder)
        if key in (contents or {}) or reference["optional"].is_on() or name in self._given:
            return (contents or {}).get(key)
        if contents is not None:
            reference["key"].refuse(f"the {kind} {holder} has no such key, so the pod would never start")
        # A token is seldom used where there is no route out, and a job that only reads it can go on.
        outcome = "holds a stand-in" if kind == "Secret" else "is unset"
        message = f"the {kind} {holder} is not in the manifest, so {name} {outcome}; add it, or pass --env {name}"
        self._manifest.note_gap(reference, message, name, _STAND_IN)
        return Content(text=_STAND_IN) if kind == "Secret" else None


def _variable(entry: Entry, name: str, content: Content) -> Variable:
    if not name.strip() or "=" in name or "\0" in name:
        entry.refuse("a variable's name cannot be blank, or hold =")
    return Variable(name=name, text=literal(content.text), secret=content.secret)
