"""A JSON Schema of scenario files, for editors. It allows the short forms that the loader does."""

from __future__ import annotations

from typing import Any

from pydantic import Field, create_model

from distlab.scenario.model import limits
from distlab.scenario.model.check_settings import takes_a_list
from distlab.scenario.model.conditions import CONDITIONS, Condition
from distlab.scenario.model.parts import Part
from distlab.scenario.model.registry import LAUNCHERS, installed_checks
from distlab.scenario.model.scenario import Scenario

Schema = dict[str, Any]

_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_SWITCH = {"enum": ["yes", "no", "on", "off"]}
_BARE_FORMS: dict[str, Schema] = {
    "Fault": {"enum": ["restart", "loss", "delay", "bandwidth", "disk-full"]},
}
_DESCRIPTIONS = {
    "format": "The version of this file format.",
    "project": "Each rank's working folder, relative to this file.",
    "manifest": "Kubernetes manifests, relative to this file. Their pods are the nodes and the job main.",
    "pods": "What the lab has worked out from a manifest.",
    "cluster": "The simulated nodes, their disks and their network.",
    "jobs": "What to run, by name. Jobs start together unless they say `after`.",
    "checks": "What to verify, beyond what every run is checked for.",
    "audit": "Turns every check on, and tries the job on other clusters.",
    "Audit.budget": "How long the audit may take: seconds, or a duration such as 10m.",
    "Audit.clusters": "Whether to try other disks and conditions.",
    "Audit.disks": "Whether to try a shared disk, if the scenario names no shared folder.",
    "faults": "What goes wrong once during the run.",
    "accept": "Findings to turn into notes.",
    "expect": "The run passes only if exactly these kinds of finding are found.",
    "until": "Stops a long job when every rank is this far: a trigger, or a regular expression for a line of output.",
    "matrix": "Lists of values by dotted path. Each combination is one run.",
    "warm": "Starts ranks from a process that has done the imports. A list names modules to import.",
    "timeout": "The limit for the run: seconds, or a duration such as 10m.",
    "hang_after": "How long all ranks may wait without progress before it is a hang.",
    "Cluster.nodes": "How many nodes there are: node0, node1, ...",
    "shared": "Folders on one disk for all nodes. The rest is private to a node.",
    "private": "More empty, writable folders on each node.",
    "mounts": "More of the caller's folders, copy-on-write, at the same path.",
    "hide": "Project files that no node sees.",
    "conditions": "What is true of the cluster for the whole run.",
    "gpus": "auto, none, simulated, or a count per node.",
    "simulated_gpus": "The fewest GPUs that each node shows under gpus: simulated. By default one for each rank.",
    "image": "The nodes' image. Without one they use the caller's system and Python.",
    "build": "A Dockerfile, or a folder with one, to build the nodes' image from.",
    "command": "What one rank runs, without a shell. A list is not split.",
    "launcher": "How ranks start. By default torchrun; env if warm; per-node in the background.",
    "options": "The launcher's own flags.",
    "ranks_per_node": "A count, or a list with one count for each node.",
    "Job.nodes": "The nodes that the job runs on. By default all.",
    "env": "Variables for the job. Values keep their spelling, and null leaves one unset.",
    "pass_env": "The caller's variables to pass on. Their values are never stored.",
    "Job.after": "Waits for this job to succeed or be ready.",
    "background": "A server, which is stopped when the other jobs end.",
    "ready": "When a server counts as up.",
    "independent": "The ranks are not meant to connect to anything.",
    "kill": "Kills a rank with its descendants, or a node.",
    "pause": "Freezes a rank with its descendants, or a node.",
    "restart": "Restarts a node. Its disk is kept.",
    "preempt": "Warns a job with a signal, kills it after the grace, and starts it again on the same disks.",
    "Preempt.signal": "The warning, such as TERM or USR1; KILL gives none. By default a batch script's, or TERM.",
    "Preempt.grace": "The time from the warning to SIGKILL. By default a batch script's, or 30 s.",
    "Preempt.command": "What starts afterwards, if it is another command.",
    "Preempt.nodes": "How many nodes the job has afterwards.",
    "partition": "Groups of nodes that cannot reach each other.",
    "loss": "Drops some of a node's packets.",
    "delay": "Delays a node's packets.",
    "bandwidth": "Limits a node's bandwidth.",
    "disk-full": "Fills a node's disk.",
    "when": "The moment at which the fault happens. By default the job's start.",
    "for": "The fault heals after this long.",
    "Trigger.output": "A regular expression for a line that a rank prints.",
    "Trigger.file": "A file that appears.",
    "Trigger.after": "The time since the job's start.",
    "Trigger.step": "Just after this optimizer step, counted from 1. No rank takes the next until the lab has acted.",
    "Trigger.writing": "A file that a rank is saving. The rank is held there until the lab has acted.",
    "Trigger.count": "For `writing`: which of a rank's saves of a matching file, counted from 1.",
    "Trigger.part": "For `writing`: how much is written, from 0, before it is opened, to 1, when it is whole.",
    "kind": "The kind of finding.",
    "reason": "Why this finding does no harm.",
}


def json_schema() -> Schema:
    schema = _scenario_with_checks().model_json_schema()
    kind = {"enum": list(installed_checks().kinds)}
    parts: dict[str, Schema] = schema["$defs"]
    fields = {name: part.get("properties", {}) for name, part in (parts | {"Scenario": schema}).items()}

    fields["Cluster"]["conditions"]["items"] = {"anyOf": [{"enum": list(CONDITIONS)}, _conditions()]}
    fields["Cluster"]["nodes"]["maximum"] = limits.NODES
    fields["Accept"]["kind"] = dict(kind)
    fields["Job"]["launcher"] = {"enum": list(LAUNCHERS), "type": "string"}
    fields["Job"]["command"] = {"type": ["string", "array"], "items": _SCALAR, "minItems": 1, "minLength": 1}
    fields["Job"]["env"] = {
        "type": ["object", "array"],
        "additionalProperties": _SCALAR,
        "items": {"type": "string", "pattern": "="},
    }
    fields["Scenario"]["expect"] = {"type": "array", "items": kind}
    fields["Scenario"]["warm"]["anyOf"].append({"type": "string"})
    fields["Scenario"]["audit"]["anyOf"].append({"type": "boolean"})
    fields["Scenario"]["matrix"] = {"type": "object", "additionalProperties": {"minItems": 1}}
    fields["Scenario"]["manifest"] = {"type": "array", "items": {"type": "string"}, "minItems": 1}
    for owner in ("Job", "Scenario"):
        fields[owner]["until"]["anyOf"].append({"type": "string"})

    for name, part in (parts | {"Scenario": schema}).items():
        _loosen(name, part)
    for check in installed_checks().by_name.values():
        check.amend_schema(parts)
    for name, bare in (_BARE_FORMS | {"Accept": kind}).items():
        parts[name] = {"anyOf": [bare, parts[name]]}
    # A manifest supplies the job and its command.
    schema["if"], schema["else"] = {"required": ["manifest"]}, {"required": schema.pop("required")}
    schema["else"]["properties"] = {"jobs": {"additionalProperties": {"required": parts["Job"].pop("required")}}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "distlab scenario",
        "description": "A simulated cluster, the jobs to run on it, and what to verify.",
    }


def _scenario_with_checks() -> type[Scenario]:
    keys: dict[str, Any] = {}
    for name, check in installed_checks().by_name.items():
        if check.has_key:
            settings: Any = check.Settings.model_fields["root"].annotation if takes_a_list(check) else check.Settings
            forms = settings if takes_a_list(check) else settings | bool if check.Settings.model_fields else bool
            keys[name] = (forms, Field(None, description=check.description or None))
    return create_model("Scenario", __base__=Scenario, checks=(create_model("Checks", __base__=Part, **keys), None))


def _conditions() -> Schema:
    return {
        "type": "object",
        "properties": {name: _parameters(kind) for name, kind in CONDITIONS.items()},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }


def _parameters(kind: type[Condition]) -> Schema:
    parameters = kind.model_json_schema()
    _loosen(kind.__name__, parameters)
    bare_list = [parameters["properties"][kind.list_field]] if kind.list_field else []
    return {"anyOf": [parameters, *bare_list, {"enum": [None, True]}]}


def _loosen(name: str, part: Schema) -> None:
    """Describes each key, and allows what every part does: no value, one item for a list, yes and no."""
    part.pop("title", None)
    for key, field in part.get("properties", {}).items():
        outer = {note: field.pop(note) for note in ("default", "description") if note in field}
        field.pop("title", None)
        forms = list(field.get("anyOf", [field]))
        types = [form.get("type") for form in forms]
        if [kind for kind in types if kind != "null"] == ["array"]:
            forms.append(forms[types.index("array")].get("items", {}))
        if "boolean" in types:
            forms.append(_SWITCH)
        if "null" not in types and key not in part.get("required", []):
            forms.append({"type": "null"})
        if description := outer.get("description") or _DESCRIPTIONS.get(f"{name}.{key}", _DESCRIPTIONS.get(key)):
            outer["description"] = description
        part["properties"][key] = outer | (forms[0] if len(forms) == 1 else {"anyOf": forms})
