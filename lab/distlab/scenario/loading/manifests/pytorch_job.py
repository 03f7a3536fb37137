"""The pods of a PyTorchJob, as Kubeflow's Training Operator 1.9 makes them."""

from __future__ import annotations

from distlab.scenario.loading.manifests.drafts import DraftPod, PodTemplate, Service, Workload
from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.manifests.objects import Manifest
from distlab.scenario.model import limits
from distlab.scenario.model.pods import Group, Restart
from distlab.scenario.model.problems import unknown

_DEFAULT_PORT = 23456
_LABELS = "training.kubeflow.org"
_RESTARTS: dict[str, Restart] = {
    "OnFailure": "container",
    "Always": "container",
    "Never": "never",
    "ExitCode": "after-signal",
}
_RUN_POLICY_FIELDS = "backoffLimit cleanPodPolicy ttlSecondsAfterFinished schedulingPolicy suspend managedBy"
_ELASTIC_FIELDS = (
    "minReplicas maxReplicas rdzvBackend rdzvPort rdzvHost rdzvId rdzvConf standalone nProcPerNode maxRestarts"
)


def pytorch_workload(manifest: Manifest) -> Workload:
    spec, name = manifest.job["spec"].required(), manifest.name
    manifest.note_other_fields(spec, "pytorchReplicaSpecs nprocPerNode elasticPolicy runPolicy")
    manifest.note_other_fields(spec["runPolicy"], _RUN_POLICY_FIELDS)
    roles = {}
    for role, entry in spec["pytorchReplicaSpecs"].required().items():
        if role.lower() not in ("master", "worker"):
            entry.refuse(unknown("replica type", role, ("Master", "Worker")))
        manifest.note_other_fields(entry, "replicas restartPolicy template")
        roles[role.lower()] = entry
    counts = {role: roles[role]["replicas"].count(1, limits.NODES) for role in sorted(roles)}
    if counts.get("master", 1) != 1:
        roles["master"]["replicas"].refuse("a PyTorchJob has one master")
    templates = {role: PodTemplate.read(manifest, roles[role]["template"], "pytorch") for role in counts}
    given = spec["nprocPerNode"].text()
    per_pod = int(given) if given.isascii() and given.isdecimal() and len(given) < 9 else None
    common = {"PYTHONUNBUFFERED": "1"}
    if "master" in roles:
        port, master = str(_port(templates["master"])), f"{name}-master-0"
        common |= {"MASTER_PORT": port, "PET_MASTER_PORT": port, "MASTER_ADDR": master, "PET_MASTER_ADDR": master}
        common["WORLD_SIZE"] = str(sum(counts.values()) * (per_pod or 1))
    common |= {"PET_NPROC_PER_NODE": given or "auto", "PET_NNODES": str(sum(counts.values()))}
    if (elastic := spec["elasticPolicy"]).value is not None:
        manifest.note_other_fields(elastic, _ELASTIC_FIELDS)
        if "worker" not in roles:
            elastic.refuse("needs a Worker")
        common |= _elastic_variables(elastic, name, counts["worker"], _port(templates["worker"]))
    # The job fails as soon as the restarts reach the limit.
    limit = spec["runPolicy"]["backoffLimit"].count_if_given()
    workload = Workload(groups={name: Group(restarts=limit and limit - 1)})
    for rank, (role, index) in enumerate((role, index) for role, count in counts.items() for index in range(count)):
        template, pod_name = templates[role], f"{name}-{role}-{index}"
        marks = {
            "job-name": name,
            "operator-name": "pytorchjob-controller",
            "replica-type": role,
            "replica-index": index,
        }
        marks |= {"job-role": "master"} if role == "master" else {}
        own = {f"{_LABELS}/{key}": str(value) for key, value in marks.items()}
        restart = _RESTARTS[roles[role]["restartPolicy"].choice(_RESTARTS, "OnFailure")]
        hostname, subdomain = template.spec["hostname"].text(pod_name), template.spec["subdomain"].text()
        labels = template.labels | own
        pod = DraftPod(
            template, pod_name, hostname, subdomain, labels, template.annotations, restart, name, ranks=per_pod
        )
        pod.variables = common | ({"RANK": str(rank), "PET_NODE_RANK": str(rank)} if "master" in roles else {})
        workload.pods.append(pod)
        workload.services.append(Service(pod_name, own))
    return workload


def _port(template: PodTemplate) -> int:
    named = (each for each in template.main.entry["ports"] if each["name"].text() == "pytorchjob-port")
    return next((each["containerPort"].count(_DEFAULT_PORT, 65535) for each in named), _DEFAULT_PORT)


def _elastic_variables(policy: Entry, job: str, workers: int, port: int) -> dict[str, str]:
    fewest = policy["minReplicas"].count(policy["maxReplicas"].count(workers))
    settings = ",".join(f"{each['key'].text()}={each['value'].text()}" for each in policy["rdzvConf"])
    variables = {
        "PET_RDZV_ENDPOINT": f"{policy['rdzvHost'].text(f'{job}-worker-0')}:{policy['rdzvPort'].count(port)}",
        "PET_RDZV_BACKEND": policy["rdzvBackend"].text("c10d"),
        "PET_NNODES": f"{fewest}:{policy['maxReplicas'].count(fewest)}",
        "PET_MAX_RESTARTS": policy["maxRestarts"].text(),
        "PET_NPROC_PER_NODE": policy["nProcPerNode"].text(),
        "PET_RDZV_ID": policy["rdzvId"].text(),
        "PET_RDZV_CONF": settings,
    }
    given = {name: value for name, value in variables.items() if value}
    return given | ({"PET_STANDALONE": ""} if policy["standalone"].is_on() else {})
