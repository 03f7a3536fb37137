"""The pods of a Job, and of a JobSet, which is made of Jobs."""

from __future__ import annotations

from dataclasses import dataclass

from distlab.scenario.loading.manifests.drafts import DraftPod, PodTemplate, Service, Workload
from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.manifests.objects import Manifest
from distlab.scenario.model import limits
from distlab.scenario.model.pods import Group, Restart

_INDEX = "batch.kubernetes.io/job-completion-index"
_JOBSET = "jobset.sigs.k8s.io"
_DEFAULT_BACKOFF_LIMIT = 6
_JOB_FIELDS = """
    template completions parallelism completionMode backoffLimit backoffLimitPerIndex
    suspend ttlSecondsAfterFinished selector manualSelector managedBy podReplacementPolicy
"""
_JOBSET_FIELDS = """
    replicatedJobs network successPolicy failurePolicy startupPolicy coordinator volumeClaimPolicies
    suspend ttlSecondsAfterFinished managedBy
"""


@dataclass
class JobTemplate:
    spec: Entry
    pod: PodTemplate
    completions: int
    parallelism: int
    is_in_a_set: bool

    @classmethod
    def read(cls, manifest: Manifest, spec: Entry, is_in_a_set: bool = False) -> JobTemplate:
        manifest.note_other_fields(spec.required(), _JOB_FIELDS)
        parallelism = spec["parallelism"].count(1)
        completions = spec["completions"].count_if_given(limits.NODES)
        if completions is None:
            completions = spec["parallelism"].count(1, limits.NODES)
        if not (parallelism and completions):
            spec["completions" if parallelism else "parallelism"].refuse("is 0, so no pod would start")
        return cls(spec, PodTemplate.read(manifest, spec["template"], "node"), completions, parallelism, is_in_a_set)

    def add_to(self, workload: Workload, name: str, marks: dict[str, str], subdomain: str = "") -> list[DraftPod]:
        """Adds the Job's rules, and returns its pods. `marks` are labels and annotations alike."""
        spec, template = self.spec, self.pod
        mode = spec["completionMode"].choice(("Indexed", "NonIndexed"), "Indexed" if self.is_in_a_set else "NonIndexed")
        restart: Restart = "container" if self._restarts_containers() else "pod"
        per_index = spec["backoffLimitPerIndex"].count_if_given()
        limit = spec["backoffLimit"].count_if_given()
        if limit is None and per_index is None:
            limit = _DEFAULT_BACKOFF_LIMIT
        if limit and restart == "container":
            limit -= 1  # The Job fails as soon as its containers' restarts reach the limit.
        workload.groups[name] = Group(at_once=self.parallelism, restarts=limit, restarts_per_pod=per_index)
        pods = []
        for index in range(self.completions):
            own = marks | ({_INDEX: str(index)} if mode == "Indexed" else {})
            # Kubernetes ends a pod's name with five random letters.
            pod_name = f"{name}-{index}-x7k2p" if mode == "Indexed" else f"{name[:57]}-x{index:04x}"
            hostname = f"{name}-{index}" if mode == "Indexed" else template.spec["hostname"].text(pod_name)
            labels = template.labels | {"job-name": name, "batch.kubernetes.io/job-name": name} | own
            in_domain = subdomain or template.spec["subdomain"].text()
            pod = DraftPod(template, pod_name, hostname, in_domain, labels, template.annotations | own, restart, name)
            pod.index_variable = {"JOB_COMPLETION_INDEX": str(index)} if mode == "Indexed" else {}
            pods.append(pod)
        return pods

    def _restarts_containers(self) -> bool:
        policy = self.pod.spec["restartPolicy"]
        if not policy and not self.is_in_a_set:
            policy.refuse("is required in a Job: Never or OnFailure")
        return policy.choice(("Never", "OnFailure"), "OnFailure") == "OnFailure"


def job_workload(manifest: Manifest) -> Workload:
    workload = Workload()
    workload.pods = JobTemplate.read(manifest, manifest.job["spec"]).add_to(workload, manifest.name, {})
    return workload


@dataclass
class ReplicatedJob:
    entry: Entry
    name: str
    replicas: int
    job: JobTemplate


def replicated_jobs(manifest: Manifest, spec: Entry) -> list[ReplicatedJob]:
    manifest.note_other_fields(spec.required(), _JOBSET_FIELDS)
    found = []
    for entry in spec["replicatedJobs"].required():
        manifest.note_other_fields(entry, "name replicas template dependsOn groupName")
        job = JobTemplate.read(manifest, entry["template"]["spec"], is_in_a_set=True)
        for claim in (each for policy in spec["volumeClaimPolicies"] for each in policy["templates"]):
            name = claim["metadata"]["name"].text()
            job.pod.volumes[name] = Entry({"persistentVolumeClaim": {"claimName": name}}, claim.keys, claim.origins)
            manifest.new_claims.add(name)
        replicas = entry["replicas"].count(1, limits.NODES // job.completions)
        found.append(ReplicatedJob(entry, entry["name"].host_name(), replicas, job))
    return found


def jobset_workload(manifest: Manifest) -> Workload:
    return workload_of_set(manifest, manifest.job["spec"], replicated_jobs(manifest, manifest.job["spec"]))


def workload_of_set(manifest: Manifest, spec: Entry, parts: list[ReplicatedJob]) -> Workload:
    name, network, success, failure = manifest.name, spec["network"], spec["successPolicy"], spec["failurePolicy"]
    manifest.note_other_fields(failure, "maxRestarts restartStrategy")
    subdomain = network["subdomain"].host_name() if network["subdomain"] else name
    has_names = network["enableDNSHostnames"].is_on(True)
    workload = Workload(full_restarts=failure["maxRestarts"].count(0))
    workload.services = [Service(subdomain, {f"{_JOBSET}/jobset-name": name})] if has_names else []
    if success["operator"].choice(("All", "Any"), "All") == "Any":
        manifest.note_gap(success["operator"], "the lab waits for all the Jobs of `successPolicy`, and not for any one")
    awaited = success["targetReplicatedJobs"].texts()
    needed = (each for part in parts for each in part.entry["dependsOn"])
    first = {each["name"].text() for each in needed if each["status"].text() == "Complete"}
    is_ordered = spec["startupPolicy"]["startupPolicyOrder"].text() == "InOrder"
    for order in (spec["startupPolicy"], *(each for part in parts for each in part.entry["dependsOn"])):
        if order["status"].text() == "Ready" or (is_ordered and "startupPolicyOrder" in order):
            manifest.note_gap(order, "the Jobs start together, and none waits for another to be ready")
    jobs = [(part, index) for part in parts for index in range(part.replicas)]
    for number, (part, index) in enumerate(jobs):
        group = part.entry["groupName"].text("default")
        in_group = [at for at, (other, _) in enumerate(jobs) if other.entry["groupName"].text("default") == group]
        marks = {
            "jobset-name": name,
            "replicatedjob-name": part.name,
            "replicatedjob-replicas": part.replicas,
            "job-index": index,
            "job-global-index": number,
            "global-replicas": len(jobs),
            "group-name": group,
            "group-replicas": len(in_group),
            "job-group-index": in_group.index(number),
            "restart-attempt": 0,
        }
        if coordinator := spec["coordinator"]:
            place = f"{coordinator['jobIndex'].count(0)}-{coordinator['podIndex'].count(0)}"
            marks["coordinator"] = f"{name}-{coordinator['replicatedJob'].required().text()}-{place}.{subdomain}"
        labels = {f"{_JOBSET}/{key}": str(value) for key, value in marks.items()}
        pods = part.job.add_to(workload, f"{name}-{part.name}-{index}", labels, subdomain if has_names else "")
        for pod in pods:
            pod.is_awaited = not awaited or part.name in awaited
        if part.name in first:
            manifest.note_gap(
                part.entry, f"{part.name} runs on the first pod's node, before the Jobs that depend on it"
            )
        (workload.prerequisites if part.name in first else workload.pods).extend(pods)
    return workload
