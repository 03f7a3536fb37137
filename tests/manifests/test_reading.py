"""What the loader makes of each kind of manifest. The expected names and variables are the operators' own."""

import re

import pytest
from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.loading.loader import load_scenario, load_stored
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model.pods import expand_references
from support.manifests import (
    job,
    job_spec,
    jobset,
    mounts,
    pytorch_job,
    replicated,
    resource,
    save,
    service,
    template,
    train_job,
    variables,
)

GPUS = {"limits": {"nvidia.com/gpu": 4}}


@pytest.fixture
def load(tmp_path):
    def load(*documents, **options):
        (tmp_path / "job.py").touch()
        return load_scenario(save(tmp_path / "job.yaml", *documents), Overrides.from_options(**options))

    return load


def variables_of(scenario, index):
    found = {}
    for each in scenario.cluster.pods.members[index].container.variables:
        found[each.name] = expand_references(each.text, found)
    return found


def gaps_of(scenario):
    return "\n".join(each.message for each in scenario.cluster.pods.gaps)


def field(path):
    return {"fieldRef": {"fieldPath": path}}


def test_an_indexed_job_is_named_under_its_service(load):
    scenario = load(service(), job())
    second = scenario.cluster.pods.members[1]
    assert (second.hostname, variables_of(scenario, 1)) == ("train-1", {"JOB_COMPLETION_INDEX": "1"})
    tails = ("", ".default", ".default.svc", ".default.svc.cluster.local")
    assert set(second.names) == {name + tail for name in ("train-1.peers", "peers") for tail in tails}
    assert (second.shared_memory_bytes, gaps_of(scenario)) == (64 << 20, "")


def test_names_follow_the_selector_and_the_search_domains(load):
    assert load(service(selector={"app": "other"}), job()).cluster.pods.members[0].names == []
    searching = job(pod={"dnsConfig": {"searches": ["peers.default.svc.cluster.local"]}})
    assert "train-0" in load(service(), searching).cluster.pods.members[0].names
    alone = load(job())
    assert "train-0.peers" in alone.cluster.pods.members[0].names and "taken to exist" in gaps_of(alone)


def test_a_full_name_in_the_job_tells_its_namespace(load):
    manifest = job({"env": variables(STORE="mlflow.tools.svc", MASTER_ADDR="train-0.peers.team.svc.cluster.local")})
    assert load(service(), manifest).cluster.pods.members[0].names[0] == "train-0.peers.team.svc.cluster.local"


def test_a_jobset_names_and_labels_its_pods(load):
    marks = ("job-index", "job-global-index", "global-replicas", "replicatedjob-name", "coordinator")
    env = variables(**{mark: field(f"metadata.labels['jobset.sigs.k8s.io/{mark}']") for mark in marks})
    lead, workers = replicated("lead", job_spec(completions=1)), replicated("work", job_spec({"env": env}), replicas=2)
    scenario = load(jobset(lead, workers, coordinator={"replicatedJob": "lead"}, failurePolicy={"maxRestarts": 3}))
    pods = scenario.cluster.pods
    assert [pod.hostname for pod in pods.members] == [
        "train-lead-0-0",
        *(f"train-work-{j}-{i}" for j in "01" for i in "01"),
    ]
    assert "train-work-1-0.train" in pods.members[3].names and pods.full_restarts == 3
    assert list(variables_of(scenario, 3).values()) == ["1", "2", "3", "work", "train-lead-0-0.train", "0"]


def test_a_pytorch_job_counts_pods_in_rank_and_processes_in_world_size(load):
    scenario = load(pytorch_job({"env": variables(RANK="9")}, workers=2, nprocPerNode="4"))
    assert variables_of(scenario, 2) == {
        "PYTHONUNBUFFERED": "1",
        "MASTER_ADDR": "train-master-0",
        "MASTER_PORT": "23456",
        "PET_MASTER_ADDR": "train-master-0",
        "PET_MASTER_PORT": "23456",
        "WORLD_SIZE": "12",
        "RANK": "2",
        "PET_NODE_RANK": "2",
        "PET_NPROC_PER_NODE": "4",
        "PET_NNODES": "3",
    }
    assert "train-worker-1" in scenario.cluster.pods.members[2].names


def test_an_elastic_pytorch_job_has_a_rendezvous_and_no_rank(load):
    manifest = pytorch_job(workers=2, elasticPolicy={"minReplicas": 1, "maxReplicas": 3, "maxRestarts": 5})
    del manifest["spec"]["pytorchReplicaSpecs"]["Master"]
    assert variables_of(load(manifest), 1) == {
        "PYTHONUNBUFFERED": "1",
        "PET_NPROC_PER_NODE": "auto",
        "PET_NNODES": "1:3",
        "PET_RDZV_ENDPOINT": "train-worker-0:23456",
        "PET_RDZV_BACKEND": "c10d",
        "PET_MAX_RESTARTS": "5",
    }


@pytest.mark.parametrize(
    ("trainer", "told", "ranks"),
    [
        ({}, "1", 1),
        ({"numProcPerNode": 3}, "3", 3),
        ({"resourcesPerNode": {"requests": {"cpu": "1500m"}, "limits": {"cpu": 8}}}, "2", 2),
        ({"resourcesPerNode": GPUS}, "auto", 4),
    ],
)
def test_a_train_job_sets_only_torchruns_variables(load, trainer, told, ranks):
    scenario = load(train_job(command=["torchrun", "job.py"], **trainer))
    assert variables_of(scenario, 1) == {
        "JOB_COMPLETION_INDEX": "1",
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": told,
        "PET_NODE_RANK": "1",
        "PET_MASTER_ADDR": "train-node-0-0.train",
        "PET_MASTER_PORT": "29500",
    }
    assert scenario.jobs["main"].ranks_per_node == ranks
    assert scenario.cluster.gpus == ("simulated" if told == "auto" else "none")


def test_a_train_job_takes_its_runtime_from_a_list_and_patches_it(load):
    node = replicated("node", {"template": template({"env": variables(A="runtime", B="runtime")}, "node")})
    node["template"]["metadata"] = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    of_set = {"spec": {"replicatedJobs": [node]}}
    runtime = resource("ClusterTrainingRuntime", "ours", spec={"mlPolicy": {"jax": {}}, "template": of_set})
    change = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}]}
    change["containers"] = [{"name": "node", "volumeMounts": mounts(shm="/dev/shm")}]
    patch = {"template": {"spec": {"replicatedJobs": [replicated("node", {"template": {"spec": change}})]}}}
    manifest = train_job("ours", {"runtimePatches": [{"trainingRuntimeSpec": patch}]}, env=variables(B="job"))
    scenario = load({"apiVersion": "v1", "kind": "List", "items": [runtime, manifest]})
    assert variables_of(scenario, 1) == {
        "A": "runtime",
        "B": "job",
        "JOB_COMPLETION_INDEX": "1",
        "JAX_NUM_PROCESSES": "2",
        "JAX_PROCESS_ID": "1",
        "JAX_COORDINATOR_ADDRESS": "train-node-0-0.train:29500",
    }
    assert scenario.cluster.pods.members[0].shared_memory_bytes == 2 << 30


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("python job.py", 1),
        ("torchrun --nproc_per_node 3 job.py", 3),
        ("torchrun \\\n --nproc-per-node=$(EACH) job.py", 2),
        ('N=${N:-3}; python -m torch.distributed.run --nproc-per-node "$N" job.py', 3),
        ("torchrun --nproc-per-node gpu job.py", 4),
        ("torchrun --nproc-per-node $(nvidia-smi -L | wc -l) job.py", 4),
        ("accelerate launch --num_processes 6 job.py", 3),
        ("cd /app && ./start.sh", 5),
    ],
)
def test_the_ranks_of_a_pod_are_read_from_its_command(load, tmp_path, script, ranks):
    (tmp_path / "start.sh").write_text("# torchrun --nproc-per-node 9\ntorchrun --nproc-per-node 5 job.py")
    container = {"command": ["bash", "-c"], "args": [script], "env": variables(EACH="2"), "resources": GPUS}
    assert load(job(container)).jobs["main"].ranks_per_node == ranks


@pytest.mark.parametrize(
    ("container", "links"),
    [
        ({"command": ["python", "/workspace/src/train.py"]}, {"/workspace": "."}),
        ({"command": ["python", "/src/train.py"]}, {"/src": "src"}),
        ({"command": ["python", "src/train.py"], "workingDir": "/usr/src/app"}, {"/usr/src/app": "."}),
        ({"command": ["sh", "-c", "cd /app/src; python train.py"]}, {"/app": "."}),
        ({"args": ["python", "src/train.py"], "workingDir": "/"}, {}),
    ],
)
def test_the_project_is_found_above_the_manifest_and_stands_for_the_images_code(
    tmp_path, monkeypatch, container, links
):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").touch()
    save(tmp_path / "deploy/job.yaml", service(), job({"command": None} | container))
    monkeypatch.chdir(tmp_path)
    scenario = load_scenario("deploy/job.yaml", caller=Caller.now())
    assert (scenario.project, scenario.cluster.pods.links, gaps_of(scenario)) == (str(tmp_path), links, "")


@pytest.mark.parametrize("command", ["python -m src.train", "torchrun -m --nnodes=2 src.train"])
def test_the_project_is_also_found_by_a_module(tmp_path, monkeypatch, command):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").touch()
    save(tmp_path / "deploy/job.yaml", service(), job({"command": command.split()}))
    monkeypatch.chdir(tmp_path)
    assert load_scenario("deploy/job.yaml", caller=Caller.now()).project == str(tmp_path)


def test_a_command_after_the_dashes_stands_for_the_entry_point(load):
    manifest = job({"command": None, "args": ["--epochs", "1"]})
    with pytest.raises(ScenarioError, match=r"job.yaml:\d+: the container main has no `command`.*after --"):
        load(manifest)
    assert load(manifest, command=["python", "job.py"]).jobs["main"].argv == ["python", "job.py"]


def test_what_matters_and_is_not_imitated_is_named_with_its_line(load, tmp_path):
    manifest = job({"livenessProbe": {"exec": {}}}, {"hostNetwork": True, "nodeSelector": {"a": "b"}, "hostPID": False})
    manifest["spec"]["template"]["spec"]["containers"].append({"name": "proxy"})
    gaps = gaps_of(load(service(), manifest))
    lines = (tmp_path / "job.yaml").read_text().splitlines()
    named = {lines[int(number) - 1].strip(" -") for number in re.findall(r"job.yaml:(\d+)", gaps)}
    assert named == {"hostNetwork: true", "livenessProbe:", "name: proxy"}, gaps


def test_the_stored_scenario_is_whole_without_the_manifest_and_holds_no_secret(load, tmp_path):
    secret = resource("Secret", "keys", stringData={"TOKEN": "swordfish"})
    script = 'echo "$$HOME" \\\n  007 true'
    scenario = load(secret, job({"envFrom": [{"secretRef": {"name": "keys"}}], "args": [script, "", "null", "1.0"]}))
    (tmp_path / "job.yaml").unlink()
    (tmp_path / "scenario.yaml").write_text(text := dump_scenario(scenario))
    assert load_stored(tmp_path) == scenario and "swordfish" not in text


GOOD = """\
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completions: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          command: [python, job.py]
"""


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("completions: 2", "completions: ${NODES}", 5, "expected a whole number.*fill the template in"),
        ("completions: 2", "completions: 99999", 5, "past the limit"),
        ("completions: 2", "completion: 2", 5, "did you mean 'completions'"),
        ("command: [python, job.py]", "command: python job.py", 11, "expected a list"),
        ("command: [python, job.py]", "command: [python, job.py", 11, "not valid YAML"),
        ("Never", "Always", 8, "unknown value 'Always'"),
        ("name: train", "name: My_Job", 3, "small letters"),
        ("kind: Job", "kind: job", 2, "did you mean 'Job'"),
        ("kind: Job", "kind: Deployment", 1, "holds Deployment, and the lab runs a Job"),
        ("job.py]", "job.py]\n          volumeMounts: [{name: data, mountPath: /data}]", 12, "unknown volume 'data'"),
        ("job.py]", "job.py]\n          resources: {limits: {nvidia.com/gpu: two}}", 12, "whole number"),
        ("job.py]", "job.py]\n---\n" + GOOD, 13, "a second job"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_line(tmp_path, old, new, line, cause):
    (tmp_path / "job.yaml").write_text(GOOD.replace(old, new))
    with pytest.raises(ScenarioError, match=rf"job.yaml:{line}: .*{cause}"):
        load_scenario(tmp_path / "job.yaml")


def test_options_that_a_manifest_cannot_follow_are_refused(load):
    with pytest.raises(ScenarioError, match=r"--nodes.*only 2 pods"):
        load(job(), nodes=3)
    with pytest.raises(ScenarioError, match=r"--launcher.*starts its own pods"):
        load(job(), launcher="env")
    with pytest.raises(ScenarioError, match="needs a Kubernetes manifest"):
        load_scenario(None, Overrides.from_options(command="true", launcher="pods"))
    with pytest.raises(ScenarioError, match=r"ours is not in the manifest.*kubectl get clustertrainingruntime ours"):
        load(train_job("ours"))
