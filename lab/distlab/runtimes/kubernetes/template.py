"""The user's settings: above all the template, with what a cluster asks of pods and claims, such as tolerations."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.scenario.loading.text import read_text, without_layout_tabs
from distlab.scenario.model import limits

Json = dict[str, Any]
VARIABLE, WAIT_VARIABLE = "DISTLAB_POD_TEMPLATE", "DISTLAB_KUBERNETES_WAIT"
_KINDS = ("Pod", "PodTemplate", "PersistentVolumeClaim")
_FORBIDDEN = {
    "hostNetwork": "each node needs ports of its own",
    "hostPID": "the lab's agent must be process 1",
    "shareProcessNamespace": "the lab's agent must be process 1",
}


@dataclass(frozen=True)
class Template:
    pod: Json = field(default_factory=dict)
    """Its `metadata` and `spec`, without the container."""
    container: Json = field(default_factory=dict)
    claim: Json = field(default_factory=dict)

    def setting(self, name: str) -> Any:
        """Of the security context, in which the container's word counts before the pod's."""
        of_pod = self.pod.get("spec", {}).get("securityContext", {})
        return self.container.get("securityContext", {}).get(name, of_pod.get(name))


def read_wait_s(caller: Caller) -> float | None:
    return caller.amount(WAIT_VARIABLE, "seconds")


def read_template(caller: Caller) -> Template:
    """Raises ScenarioError."""
    if not (typed := caller.variables.get(VARIABLE, "").strip()):
        return Template()
    name = f"{VARIABLE}: {typed}"
    if not caller.path(typed).is_file():
        raise ScenarioError(f"{name} is no file")
    try:
        documents = list(
            YAML(typ="safe").load_all(without_layout_tabs(read_text(caller.path(typed), limits.FILE_BYTES)))
        )
    except MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ScenarioError(f"{name}{line}: {error.problem}") from None
    except YAMLError as error:
        raise ScenarioError(f"{name}: {' '.join(str(error).split())}") from None
    found: dict[str, Json] = {}
    for document in filter(None, documents):
        kind, parts = _kind_and_parts(name, _plain(document))
        if found.setdefault(kind, parts) is not parts:
            raise ScenarioError(f"{name} has more than one {kind}")
    pod = found.get("Pod", {"spec": {}})
    for key, why in _FORBIDDEN.items():
        if pod["spec"].get(key):
            raise ScenarioError(f"{name}: leave out `{key}`, since {why}")
    containers = pod["spec"].pop("containers", None) or [{}]
    if not (isinstance(containers, list) and len(containers) == 1 and isinstance(containers[0], dict)):
        raise ScenarioError(
            f"{name}: `containers` must list just one, since a pod ends with it; "
            "make a sidecar an init container with `restartPolicy: Always`"
        )
    if not all(isinstance(each.get("securityContext", {}), dict) for each in (pod["spec"], containers[0])):
        raise ScenarioError(f"{name}: `securityContext` must be a mapping")
    return Template(pod, containers[0], found.get("PersistentVolumeClaim", {}))


def _kind_and_parts(name: str, document: Any) -> tuple[str, Json]:
    kind = str(document.get("kind", "Pod")) if isinstance(document, dict) else ""
    if kind not in _KINDS:
        guess = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(kind.title(), _KINDS, 1))
        raise ScenarioError(f"{name} may hold a Pod and a PersistentVolumeClaim, and has {kind or 'neither'}{guess}")
    if kind == "PodTemplate":
        kind, document = "Pod", document.get("template")
    if not isinstance(document, dict) or not all(isinstance(document.get(x, {}), dict) for x in ("metadata", "spec")):
        raise ScenarioError(f"{name}: the {kind}'s `metadata` and `spec` must be mappings")
    if stray := sorted(document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}):
        raise ScenarioError(f"{name}: a {kind} has no key `{stray[0]}`; it may belong under `spec`")
    metadata = {key: value for key, value in document.get("metadata", {}).items() if key in ("labels", "annotations")}
    return kind, {"metadata": metadata, "spec": document.get("spec", {})}


def _plain(value: Any) -> Any:
    """As JSON can hold it. A key with no value is as good as none."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def merged(*layers: Json) -> Json:
    """A later layer's values count. Mappings are merged, and lists are joined."""
    result: Json = {}
    for key, value in (item for layer in layers for item in layer.items()):
        earlier = result.get(key)
        if isinstance(earlier, dict) and isinstance(value, dict):
            value = merged(earlier, value)
        elif isinstance(earlier, list) and isinstance(value, list):
            value = earlier + [each for each in value if each not in earlier]
        result[key] = value
    return result
