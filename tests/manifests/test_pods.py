"""Manifests on real nodes."""

import base64
import subprocess
import sys

import pytest
from distlab.protocol.events import Identified
from support.images import python_image
from support.jobs import PEERS, PLAIN
from support.manifests import (
    INDEX,
    job,
    job_spec,
    jobset,
    mounts,
    pytorch_job,
    replicated,
    resource,
    save,
    service,
    train_job,
    variables,
)

SECRET = "correct-horse-battery"
CLAIM = resource("PersistentVolumeClaim", "disk", spec={"accessModes": ["ReadWriteMany"]})
ON_CLAIM = {"volumes": [{"name": "disk", "persistentVolumeClaim": {"claimName": "disk"}}]}


def peer(master="train-0.peers", more=(), **container):
    """A container with the variables that `peers.py` needs."""
    env = variables(RANK=INDEX, LOCAL_RANK="0", WORLD_SIZE="2", MASTER_ADDR=master)
    return {"env": [*env, *more], "volumeMounts": [], **container}


def run(project, body, *documents, prelude=PLAIN, **options):
    project.write("peers.py", PEERS)
    project.write("job.py", prelude + project.write("body.txt", body).read_text())
    return project.run(save(project.path / "job.yaml", *documents), **{"timeout": 90, **options})


def notes(run, kind):
    return [note.message for note in run.result.notes if note.kind == kind]


def test_a_node_is_its_pod(project_on_each_runtime):
    project = project_on_each_runtime
    settings = resource("ConfigMap", "settings", data={"RATE": "0.10", "PRICE": "$(RATE)"})
    secret = resource("Secret", "keys", data={"token": base64.b64encode(SECRET.encode()).decode()})
    more = variables(
        TOKEN={"secretKeyRef": {"name": "keys", "key": "token"}},
        ADDRESS={"fieldRef": {"fieldPath": "status.podIP"}},
        MIXED="$(RATE) $$(RATE) $(LATER) $HOME",
        LATER="x",
    )
    container = peer(
        more=more,
        command=["/opt/conda/bin/python", "/opt/ml/code/job.py", "$(JOB_COMPLETION_INDEX)", "$(TOKEN)"],
        workingDir="/opt/ml/code",
        envFrom=[{"configMapRef": {"name": "settings"}}],
        volumeMounts=mounts(disk="/opt/ml/code/out", scratch="/scratch", settings="/etc/settings", keys="/keys"),
    )
    prepare = {
        "name": "prepare",
        "command": ["sh", "-c", "hostname > /work/name"],
        "volumeMounts": mounts(scratch="/work"),
    }
    volumes = [{"name": "scratch", "emptyDir": {}}, {"name": "settings", "configMap": {"name": "settings"}}]
    volumes += [{"name": "keys", "secret": {"secretName": "keys"}}, *ON_CLAIM["volumes"]]
    body = """
        def find(name):
            try:
                return sorted(socket.gethostbyname_ex(name)[2])
            except OSError:
                return None
        write(f"/opt/ml/code/out/{RANK}")
        write("/results/own")
        barrier()
        shm = os.statvfs("/dev/shm")
        print("the token is", os.environ["TOKEN"])
        tell(
            host=NODE, full=socket.getfqdn(), shm=shm.f_blocks * shm.f_frsize, out=sorted(os.listdir("out")),
            names=[find(x) for x in ("train-0", "node0", "train-0.peers.default.svc.cluster.local.", "peers")],
            env=[os.environ[x] for x in ("HOSTNAME", "ADDRESS", "MIXED", "PRICE")], index=sys.argv[1],
            files=[open(x).read() for x in ("/scratch/name", "/etc/settings/RATE")],
            secrets=[x[::-1] for x in (os.environ["TOKEN"], open("/keys/token").read(), sys.argv[2])],
        )
    """
    manifest = job(container, {"volumes": volumes, "initContainers": [prepare]})
    done = run(project, body, service(), settings, secret, CLAIM, manifest).assert_clean()
    assert done.facts(1) == {
        "host": "train-1",
        "full": "train-1.peers.default.svc.cluster.local",
        "shm": 64 << 20,
        "out": ["0", "1"],
        "names": [None, None, ["10.77.0.10"], ["10.77.0.10", "10.77.0.11"]],
        "env": ["train-1", "10.77.0.11", "0.10 $(RATE) $(LATER) $HOME", "$(RATE)"],
        "index": "1",
        "files": ["train-1\n", "0.10"],
        "secrets": [SECRET[::-1]] * 3,
    }
    stored = b"".join(file.read_bytes() for file in done.folder.path.rglob("*") if file.is_file())
    assert b"the token is ***" in stored
    assert SECRET.encode() not in stored and base64.b64encode(SECRET.encode()) not in stored
    (project.path / "job.yaml").unlink()
    again = subprocess.run([sys.executable, "-m", "distlab", "check", done.folder.path], capture_output=True, text=True)
    assert again.returncode == 0 and "2 ranks on 2 nodes" in again.stdout, again


@pytest.mark.needs("base-images", "docker")
def test_in_an_image_the_project_and_a_volume_are_where_the_manifest_says(project):
    project.runtime = "docker"
    container = peer(command=["python3", "/workspace/job.py"], volumeMounts=mounts(disk="/workspace/out"))
    body = 'write(f"/workspace/out/{RANK}"); barrier(); tell(out=sorted(os.listdir("/workspace/out")), host=NODE)'
    done = run(project, body, service(), CLAIM, job(container, ON_CLAIM), image=python_image()).assert_clean()
    assert done.facts(1) == {"out": ["0", "1"], "host": "train-1"}


def test_a_second_writer_on_a_claim_is_traced_to_its_rank(project):
    manifest = job(peer(volumeMounts=mounts(disk="/ckpt")), ON_CLAIM)
    done = run(project, 'barrier()\nwrite("/ckpt/model.pt")', service(), CLAIM, manifest, rank_zero_only=["/ckpt"])
    assert done.kinds == ["non-zero-writer", "write-conflict"], repr(done)
    assert next(each for each in done.result.findings if each.kind == "non-zero-writer").ranks == [1]


@pytest.mark.parametrize(
    ("master", "selector", "cause"),
    [
        ("train-0", None, "bare name resolves only inside that pod"),
        ("train-0-0.peers", None, "its Service has no pod of that name"),
        ("train-0.workers", None, "not its Service"),
        ("train-0.peers", {"app": "other"}, "no Service selects that pod"),
    ],
)
def test_a_wrong_name_of_a_peer_is_the_jobs_fault(project, master, selector, cause):
    done = run(project, "if RANK: barrier()", service(selector=selector), job(peer(master)))
    assert cause in done.only("unreachable", [1]).message


@pytest.mark.parametrize(
    ("body", "container", "reason"),
    [
        ("dial('mlflow.tools.svc.cluster.local', 80)", {}, "no pod of this run"),
        ("dial('train-0.peers.team.svc.cluster.local', 80)", {}, "names no namespace"),
        ("open('/data/train.csv')", {"volumeMounts": mounts(disk="/data")}, "/data starts empty"),
        ("os.environ['RATE']", {"envFrom": [{"configMapRef": {"name": "absent"}}]}, "absent is not in the manifest"),
        ("write('/usr/share/model/weights')", {}, "mount a volume there"),
        ("import only_in_the_image", {"image": "distlab-test-base:python"}, "ran in your environment"),
        ("open('/opt/ml/config.json')", {"image": "distlab-test-base:python"}, "ran in your environment"),
        ("", {"command": ["python", "/app/other.py"]}, "/app/other.py is not in the project"),
    ],
)
def test_what_the_lab_left_out_is_not_the_jobs_fault(project, body, container, reason):
    assert reason in run(project, body, service(), job(peer(**container), ON_CLAIM)).unknown()


def test_a_file_that_is_missing_from_the_project_is_not_put_down_to_the_image(project):
    container = peer(image="distlab-test-base:python")
    run(project, "open(os.path.abspath('config.json'))", service(), job(container)).only("rank-failed")


def test_a_job_that_needs_its_sidecar_is_unknown(project):
    proxy = {"name": "proxy", "restartPolicy": "Always", "command": ["proxy"]}
    done = run(project, "dial('localhost', 6379, 0)", service(), job(peer(), {"initContainers": [proxy]}))
    assert "the sidecar proxy is not started" in done.unknown()


def test_an_init_container_that_waits_for_ever_is_unknown(project):
    wait = {"name": "wait", "command": ["sh", "-c", "until only-in-its-image; do sleep 1; done"]}
    assert "did not end" in run(project, "", service(), job(peer(), {"initContainers": [wait]}), timeout=1).unknown()


@pytest.mark.sweep
def test_a_job_that_does_not_follow_a_smaller_shape_is_unknown(project):
    body = "import torch.distributed as dist\ndist.init_process_group('gloo', world_size=3)"
    done = run(project, body, pytorch_job(workers=2), prelude="", nodes=2, warm=True, hang_after=1)
    assert "still asked for 3" in done.unknown()


def test_a_gap_excuses_no_other_failure(project):
    container = peer(image="distlab-test-base:python", volumeMounts=mounts(disk="/data"))
    done = run(project, "barrier()\nif RANK: 1 / 0", service(), job(container, ON_CLAIM))
    assert done.only("rank-failed", [1]).source == project.line_of("1 / 0") and len(notes(done, "not-imitated")) == 2


def test_a_failed_init_container_keeps_its_pod_from_starting(project):
    prepare = {"name": "prepare", "command": ["sh", "-c", "echo no good; exit 3"]}
    done = run(project, "", service(), job(peer(), {"initContainers": [prepare]}))
    assert "exited with status 3" in done.only("rank-failed").message
    assert {each.role for each in done.events(Identified)} == {"launcher"}


FAILS_ONCE = """
    with open(f"/disk/{RANK}", "a+") as starts:
        starts.write(".")
        starts.seek(0)
        count = len(starts.read())
    if RANK == 1 and count == 1:
        time.sleep(0.5)
        raise RuntimeError("only the first time")
    barrier()
    tell(starts=count)
"""


def test_a_job_starts_the_failed_pod_alone(project):
    container = peer(volumeMounts=mounts(disk="/disk"))
    done = run(project, FAILS_ONCE, service(), CLAIM, job(container, ON_CLAIM, backoffLimit=1)).assert_passed()
    assert [done.facts(rank)["starts"] for rank in (0, 1)] == [1, 2]
    assert "train-1 was restarted after rank 1 (node1) raised RuntimeError" in notes(done, "restart")[0]
    run(project, FAILS_ONCE, service(), CLAIM, job(container, ON_CLAIM)).only("rank-failed", [1])


@pytest.mark.parametrize(("policy", "left"), [("OnFailure", ["/scratch/f", "/disk/f"]), ("Never", ["/disk/f"])])
def test_a_pod_that_starts_again_has_only_its_volumes(project, policy, left):
    body = """
        paths = ["out/f", "/tmp/f", "/scratch/f", "/disk/f"]
        if not os.path.exists("/disk/f"):
            sys.exit([write(each) for each in paths] and 1)
        tell(left=[each for each in paths if os.path.exists(each)])
    """
    pod = {"restartPolicy": policy, "volumes": [{"name": "scratch"}, *ON_CLAIM["volumes"]]}
    container = peer(volumeMounts=mounts(disk="/disk", scratch="/scratch"))
    done = run(project, body, service(), CLAIM, job(container, pod, completions=1, backoffLimit=2))
    assert done.assert_passed().facts(0) == {"left": left}


def test_a_jobset_starts_all_its_pods_again(project):
    spec = job_spec(peer("train-work-0-0.train", volumeMounts=mounts(disk="/disk")), ON_CLAIM)
    done = run(project, FAILS_ONCE, CLAIM, jobset(replicated("work", spec), failurePolicy={"maxRestarts": 1}))
    assert [done.assert_passed().facts(rank)["starts"] for rank in (0, 1)] == [2, 2]


def test_a_pod_that_fails_twice_in_one_place_ends_the_run(project):
    container = {"env": variables(LOCAL_RANK="0")}
    done = run(project, "print('started')\nif RANK: 1 / 0", pytorch_job(container, restart="OnFailure"))
    done.only("rank-failed", [1])
    assert done.log(1).count("started") == 2


@pytest.mark.sweep
def test_a_killed_rank_is_started_again_by_its_restart_policy(project):
    body = (
        "if RANK and not os.path.exists('/disk/once'):\n write('/disk/once'); print('ready'); time.sleep(60)\nbarrier()"
    )
    manifest = job(peer(volumeMounts=mounts(disk="/disk")), ON_CLAIM, backoffLimit=1)
    faults = [{"kill": {"rank": 1}, "when": {"output": "ready"}}]
    run(project, body, service(), CLAIM, manifest, faults=faults).assert_passed()


def test_a_jobset_keeps_its_order_and_ends_with_the_jobs_that_count(project):
    def part(name, script, **fields):
        container = {"command": ["sh", "-c", script], "volumeMounts": mounts(disk="/disk")}
        return replicated(name, job_spec(container, ON_CLAIM, completions=1), **fields)

    lead = part("lead", "cat /disk/data", dependsOn=[{"name": "fetch", "status": "Complete"}])
    parts = [part("fetch", "sleep 0.3; echo fetched > /disk/data"), lead, part("server", "sleep 600")]
    manifest = jobset(*parts, successPolicy={"operator": "All", "targetReplicatedJobs": ["lead"]})
    assert "fetched" in run(project, "", CLAIM, manifest, independent=True).assert_passed().log(0)


@pytest.mark.sweep
def test_too_little_parallelism_is_named(project):
    body = "import torch.distributed as dist\ndist.init_process_group('gloo')"
    manifest = job(peer(more=variables(MASTER_PORT="29500")), parallelism=1)
    done = run(project, body, service(), manifest, warm=True, hang_after=2)
    assert "`parallelism` lets only 1 of 2 run" in done.only("hang").message


def test_processes_that_share_their_pods_rank_are_told_so(project):
    body = """
        import torch.distributed as dist, torch.multiprocessing as mp
        mp.start_processes(lambda _: dist.init_process_group("gloo"), nprocs=2, start_method="fork")
    """
    done = run(project, body, pytorch_job(nprocPerNode="2"), prelude="", warm=True, hang_after=2)
    assert "RANK counts pods" in next(each for each in done.result.findings if each.kind == "world-mismatch").fix


@pytest.mark.sweep
def test_a_batch_that_a_worker_cannot_hand_over_is_put_down_to_shared_memory(project):
    """The worker's own thread meets the error and only prints it, so the rank waits for ever."""
    body = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        samples = [torch.zeros(20_000_000)] * dist.get_rank()
        for batch in torch.utils.data.DataLoader(samples, batch_size=None, num_workers=1):
            pass
        dist.barrier()
    """
    done = run(project, body, pytorch_job(), prelude="", warm=True, hang_after=2, timeout=40)
    assert "train-worker-0 holds only 64 MB" in done.only("shared-memory-full", [1]).message


def test_a_large_train_job_runs_smaller_under_its_own_torchrun(project):
    body = """
        import json, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("FACTS", json.dumps({"world": dist.get_world_size(), "gpus": torch.cuda.device_count()}))
        dist.barrier()
        dist.destroy_process_group()
    """
    command = ["bash", "-c", "torchrun --nnodes=16 --nproc-per-node=8 /app/job.py"]
    manifest = train_job(numNodes=16, command=command, resourcesPerNode={"limits": {"nvidia.com/gpu": 8}})
    done = run(project, body, manifest, prelude="", nodes=2, ranks_per_node=1).assert_passed()
    assert done.facts(1) == {"world": 2, "gpus": 1}
    assert notes(done, "reshaped") == ["the TrainJob has 128 ranks in 16 pods, and ran with 2 in 2"]


@pytest.mark.sweep
def test_an_audit_passes_the_bundled_job_and_makes_its_experiments(project):
    done = project.run("kubernetes-job", audit={"clusters": False}).assert_passed()
    assert {done.result.check(name).verdict for name in ("resume", "gradients")} == {"pass"}


@pytest.mark.sweep
def test_a_checkpoint_on_no_volume_is_not_resumed(project):
    done = project.run(
        "kubernetes-job",
        check=["resume"],
        env=["CHECKPOINT=last.pt"],
        ranks_per_node=1,
        **{"checks.rank_zero_only": []},
    )
    assert "saves last.pt at train.py:36, which no volume holds" in done.only("not-resumed").message


@pytest.mark.sweep
def test_torchrun_in_pods_that_restart_goes_on_after_a_crash(project):
    body = """
        import os, pathlib, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1 and not (mark := pathlib.Path("/disk/crashed")).exists():
            mark.touch()
            raise RuntimeError("only the first time")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    """
    container = {"command": ["torchrun", "job.py"], "volumeMounts": mounts(disk="/disk")}
    manifest = pytorch_job(container, restart="OnFailure", nprocPerNode="1")
    for replica in manifest["spec"]["pytorchReplicaSpecs"].values():
        replica["template"]["spec"] |= ON_CLAIM
    done = run(project, body, CLAIM, manifest, prelude="", timeout=200).assert_passed()
    assert any("only the first time" in each for each in notes(done, "restart"))
    always = run(project, body.replace("mark.touch()", "pass"), CLAIM, manifest, prelude="", timeout=200)
    assert always.only("rank-failed", [1]).source == project.line_of("raise")
