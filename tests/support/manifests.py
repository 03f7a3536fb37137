"""Small manifests for tests, built as maps and saved as YAML."""

import copy

from ruamel.yaml import YAML

INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}


def resource(kind, name, version="v1", **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def service(name="peers", selector=None):
    return resource("Service", name, spec={"clusterIP": "None", "selector": selector or {"job-name": "train"}})


def variables(**values):
    return [{"name": name, "valueFrom" if isinstance(each, dict) else "value": each} for name, each in values.items()]


def mounts(**paths):
    return [{"name": name, "mountPath": path} for name, path in paths.items()]


def template(container=None, name="main", **pod):
    return {"spec": {"containers": [{"name": name, "command": ["python", "job.py"], **(container or {})}], **pod}}


def job_spec(container=None, pod=None, **spec):
    shape = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
    return shape | spec | {"template": template(container, **{"restartPolicy": "Never", **(pod or {})})}


def job(container=None, pod=None, **spec):
    return resource("Job", "train", "batch/v1", spec=job_spec(container, {"subdomain": "peers", **(pod or {})}, **spec))


def jobset(*replicated, **spec):
    return resource("JobSet", "train", "jobset.x-k8s.io/v1alpha2", spec={"replicatedJobs": list(replicated), **spec})


def replicated(name, spec, **fields):
    return {"name": name, "template": {"spec": spec}, **fields}


def pytorch_job(container=None, workers=1, restart="Never", **spec):
    replica = {"restartPolicy": restart, "template": template(container, "pytorch")}
    roles = {"Master": replica, "Worker": copy.deepcopy(replica) | {"replicas": workers}}
    return resource("PyTorchJob", "train", "kubeflow.org/v1", spec={"pytorchReplicaSpecs": roles, **spec})


def train_job(runtime="torch-distributed", spec=None, **trainer):
    fields = {"runtimeRef": {"name": runtime}, "trainer": {"numNodes": 2, **trainer}, **(spec or {})}
    return resource("TrainJob", "train", "trainer.kubeflow.org/v1alpha1", spec=fields)


def save(file, *documents):
    file.parent.mkdir(parents=True, exist_ok=True)
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = yaml.sort_base_mapping_type_on_output = False
    yaml.dump_all(documents, file)
    return file
