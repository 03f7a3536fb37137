"""The pods of a TrainJob, as Kubeflow Trainer 2.3 makes them: a JobSet from a runtime, with the job's changes."""

from __future__ import annotations

from distlab.scenario.loading.manifests.batch import ReplicatedJob, replicated_jobs, workload_of_set
from distlab.scenario.loading.manifests.drafts import ContainerTemplate, PodTemplate, Workload
from distlab.scenario.loading.manifests.entries import Entry
from distlab.scenario.loading.manifests.objects import Manifest
from distlab.scenario.model import limits

_PORT = 29500
_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
_STOCK_RUNTIMES = {"torch-distributed": "torch", "jax-distributed": "jax"}
_JOB_FIELDS = """
    runtimeRef trainer initializer runtimePatches podTemplateOverrides podSpecOverrides
    labels annotations suspend managedBy
"""
_PATCH_FIELDS = """
    volumes containers initContainers targetJobs serviceAccountName imagePullSecrets securityContext nodeSelector
    affinity tolerations schedulingGates
"""


def train_workload(manifest: Manifest) -> Workload:
    spec = manifest.job["spec"].required()
    trainer = spec["trainer"]
    manifest.note_other_fields(spec, _JOB_FIELDS)
    manifest.note_other_fields(trainer, "image command args env numNodes numProcPerNode resourcesPerNode")
    runtime = _runtime(manifest, spec["runtimeRef"])
    policy, of_set = runtime["mlPolicy"], runtime["template"]["spec"]
    if "mpi" in policy or "flux" in policy:
        policy.refuse("only the policies torch and jax are imitated; for MPI, run the script with --launcher mpirun")
    manifest.note_other_fields(policy, "numNodes torch jax")
    parts = _without_initializers(manifest, replicated_jobs(manifest, of_set), spec["initializer"])
    lead = next((each for each in parts if _step_of(each) == "trainer"), None)
    if lead is None:
        of_set["replicatedJobs"].refuse(f"no job's template has the label {_STEP}: trainer")
    for part in parts:
        for patch in _patches_of(spec, part.name):
            _apply(manifest, patch, part.job.pod)
    nodes = trainer["numNodes"].count(policy["numNodes"].count(1, limits.NODES), limits.NODES)
    lead.replicas, lead.job.completions, lead.job.parallelism = 1, nodes, max(nodes, 1)
    main = lead.job.pod.main
    main.image, main.resources = trainer["image"] or main.image, trainer["resourcesPerNode"] or main.resources
    main.command, main.args = trainer["command"].texts() or main.command, trainer["args"].texts() or main.args
    main.env = _upserted(main.env, trainer["env"])
    workload = workload_of_set(manifest, of_set, parts)
    master = f"{manifest.name}-node-0-0.{manifest.name}"
    for index, pod in enumerate(each for each in workload.pods if each.template is lead.job.pod):
        if "torch" in policy:
            pod.variables = {
                "PET_NNODES": str(nodes),
                "PET_NPROC_PER_NODE": _ranks_per_node(trainer, policy, main),
                "PET_NODE_RANK": str(index),
                "PET_MASTER_ADDR": master,
                "PET_MASTER_PORT": str(_PORT),
            }
        elif "jax" in policy:
            pod.variables = {
                "JAX_NUM_PROCESSES": str(nodes),
                "JAX_PROCESS_ID": str(index),
                "JAX_COORDINATOR_ADDRESS": f"{master}:{_PORT}",
            }
    return workload


def _runtime(manifest: Manifest, reference: Entry) -> Entry:
    name, kind = reference["name"].required().text(), reference["kind"].text("ClusterTrainingRuntime")
    if found := manifest.find(kind, name):
        return found["spec"].required()
    if name not in _STOCK_RUNTIMES:
        reference["name"].refuse(
            f"the {kind} {name} is not in the manifest, and the lab knows only {' and '.join(_STOCK_RUNTIMES)}; "
            f"add what `kubectl get {kind.lower()} {name} -o yaml` prints, after a line of ---"
        )
    pod = {"spec": {"containers": [{"name": "node"}]}}
    job = {"name": "node", "template": {"metadata": {"labels": {_STEP: "trainer"}}, "spec": {"template": pod}}}
    stock = {"mlPolicy": {_STOCK_RUNTIMES[name]: {}}, "template": {"spec": {"replicatedJobs": [job]}}}
    return Entry(stock, reference.keys, reference.origins)


def _step_of(part: ReplicatedJob) -> str:
    return part.entry["template"]["metadata"]["labels"][_STEP].text()


def _without_initializers(manifest: Manifest, parts: list[ReplicatedJob], settings: Entry) -> list[ReplicatedJob]:
    """They download, and nodes have no route out."""
    for part in parts:
        if _step_of(part).endswith("-initializer"):
            message = f"the {_step_of(part)} is not run, so nothing is downloaded"
            folders = [each["mountPath"].path() for each in part.job.pod.main.mounts]
            manifest.note_gap(settings or part.entry, message, *folders)
    return [each for each in parts if not _step_of(each).endswith("-initializer")]


def _patches_of(spec: Entry, job: str) -> list[Entry]:
    """Changes to a job's pod, in the forms of releases 2.0, 2.1 and 2.2."""

    def is_aimed_at_it(override: Entry) -> bool:
        return any(target["name"].text() == job for target in override["targetJobs"])

    sets = (each["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"] for each in spec["runtimePatches"])
    return [
        *filter(is_aimed_at_it, spec["podSpecOverrides"]),
        *(each["spec"] for each in spec["podTemplateOverrides"] if is_aimed_at_it(each)),
        *(each["template"]["spec"]["template"]["spec"] for jobs in sets for each in jobs if each["name"].text() == job),
    ]


def _apply(manifest: Manifest, patch: Entry, pod: PodTemplate) -> None:
    manifest.note_other_fields(patch, _PATCH_FIELDS)
    pod.volumes |= {each["name"].required().text(): each for each in patch["volumes"]}
    for change in (*patch["containers"], *patch["initContainers"]):
        for container in (each for each in (pod.main, *pod.init_containers) if each.name == change["name"].text()):
            container.env = _upserted(container.env, change["env"])
            container.mounts = _upserted(container.mounts, change["volumeMounts"], "mountPath")


def _upserted(old: list[Entry], new: Entry, key: str = "name") -> list[Entry]:
    return list({each[key].text(): each for each in (*old, *new)}.values())


def _ranks_per_node(trainer: Entry, policy: Entry, main: ContainerTemplate) -> str:
    """With no GPU, `auto` is one rank for each CPU that the pod asks for."""
    wanted = trainer["numProcPerNode"].text(policy["torch"]["numProcPerNode"].text("auto"))
    if wanted == "cpu" or (wanted == "auto" and not main.gpus):
        return str(max(1, main.amount("cpu", first="requests").quantity()))
    return wanted
