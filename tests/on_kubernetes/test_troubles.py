"""Whatever the cluster does to a run gives unknown with the cause, and leaves nothing."""

import contextlib
import json
import shlex
import subprocess
import sys

import pytest
from distlab.protocol.events import Spawned
from support.images import image_without_python
from support.labs import LabProcess, wait_until
from support.on_kubernetes import relay_before

pytestmark = pytest.mark.sweep

TALKING = "barrier()\nprint('running')\nwhile True:\n    barrier()\n    time.sleep(0.05)"


def assert_unknown(space, run, *words):
    assert all(each in run.unknown() for each in words), repr(run)
    wait_until(lambda: not space.objects())


def quota(space, **hard):
    space.kubectl("create", "quota", "room", f"--hard={','.join(f'{name}={most}' for name, most in hard.items())}")
    wait_until(lambda: space.objects("quota")[0]["status"].get("used"))


def test_a_pod_that_no_machine_takes(space, own_project, monkeypatch):
    own_project.job("barrier()").assert_clean()
    monkeypatch.setenv("DISTLAB_KUBERNETES_WAIT", "5")
    space.lab.close()
    assert_unknown(space, own_project.job("barrier()", gpus=1), "is pending", "Insufficient nvidia.com/gpu")


def test_a_claim_that_nothing_serves(space, own_project, monkeypatch):
    monkeypatch.setenv("DISTLAB_KUBERNETES_WAIT", "20")
    space.set_template({"kind": "PersistentVolumeClaim", "spec": {"storageClassName": "filer"}})
    assert_unknown(space, own_project.job("barrier()", shared=["out"]), "is pending", '"filer" not found')


def test_an_image_that_cannot_be_pulled(space, own_project):
    run = own_project.job("barrier()", image="127.0.0.1:1/distlab-test-none:1")
    assert_unknown(space, run, "cannot pull its image", "connection refused")


def test_an_image_without_python(space, own_project):
    space.cluster.load_image(image_without_python())
    assert_unknown(space, own_project.job("barrier()", image=image_without_python()), "neither `python` nor `python3`")


def test_a_quota_that_is_too_small(space, own_project):
    quota(space, pods=2)
    run = own_project.job("barrier()", nodes=3)
    assert_unknown(space, run, "quota is used up", "limited: pods=2")


def test_a_rank_that_outgrows_its_pod(space, own_project):
    space.set_template(containers=[{"resources": {"limits": {"memory": "200Mi"}}}])
    run = own_project.job("barrier()\nheld = b'x' * (RANK << 29)\nbarrier()")
    assert_unknown(space, run, "node1", "memory", "DISTLAB_POD_TEMPLATE")


def test_an_expected_finding_is_no_pass_once_a_rank_was_killed_for_memory(space, own_project):
    space.set_template(containers=[{"resources": {"limits": {"memory": "200Mi"}}}])
    body = "write('out/model.pt')\nbarrier()\nheld = b'x' * (RANK << 29)\nbarrier()"
    run = own_project.job(body, shared=["out"], set={"expect": ["write-conflict"]})
    assert run.verdict == "unknown" and "write-conflict" in run.kinds, repr(run)


def test_a_template_that_the_cluster_cannot_read(space, own_project):
    space.set_template(nodeSelecter={"pool": "gpu"})
    assert_unknown(space, own_project.job("barrier()"), "nodeSelecter", "DISTLAB_POD_TEMPLATE")


@pytest.mark.parametrize("condition", ["nat", "loopback-hostname", "nfs"])
def test_a_condition_that_the_policy_forbids(space, own_project, condition):
    run = own_project.job("barrier()", condition=[condition])
    assert_unknown(space, run, f"the condition {condition}")
    assert run.result.check("run").reason_codes == ["not-allowed"] and not run.events(Spawned)


def test_rights_that_are_lacking(space, own_project):
    rules = [rule for rule in space.objects("roles")[0]["rules"] if rule["resources"] != ["pods/exec"]]
    space.kubectl("patch", "role", "distlab", "--type=merge", f"--patch={json.dumps({'rules': rules})}")
    assert_unknown(space, own_project.job("barrier()"), "pods/exec", "role.yaml")


@contextlib.contextmanager
def talking(space, tmp_path):
    """A running lab, and the pod of its node1."""
    with LabProcess(tmp_path, space, TALKING) as lab:
        lab.wait_for_line("running")
        yield lab, next(pod for pod in space.running_pods() if pod["spec"]["hostname"] == "node1")


def assert_ends_unknown(lab, *words):
    assert lab.process.wait(150) == 3 and all(each in " ".join(lab.output.split()) for each in words), lab.output
    assert not any(check["findings"] for check in json.loads((lab.out / "result.json").read_text())["checks"])


def test_an_eviction(space, tmp_path):
    with talking(space, tmp_path) as (lab, pod):
        name = pod["metadata"]["name"]
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        path = f"/api/v1/namespaces/{space.namespace.name}/pods/{name}/eviction"
        space.cluster.kubectl("create", "--raw", path, "--filename=-", input=eviction)
        assert_ends_unknown(lab, "the pod of node1 was evicted")
    wait_until(lambda: not space.objects())


def test_a_token_that_stops_being_valid(space, tmp_path):
    with talking(space, tmp_path) as (lab, _):
        space.kubectl("delete", "serviceaccount", "tester")
        assert_ends_unknown(lab, "credentials", "expired")
    wait_until(lambda: not space.running_pods())


def test_a_stream_that_is_dropped(space, tmp_path):
    with relay_before(space) as relay, talking(space, tmp_path) as (lab, _):
        relay.drop_all()
        assert_ends_unknown(lab, "was dropped")
    wait_until(lambda: not space.objects())


def test_a_machine_that_falls_silent(space, tmp_path):
    machine = space.cluster.container_of(space.cluster.machines[1])
    with talking(space, tmp_path) as (lab, _):
        subprocess.run(["docker", "pause", machine], check=True)
        try:
            assert_ends_unknown(lab, "did not answer", "its machine is down")
        finally:
            subprocess.run(["docker", "unpause", machine], check=True)
    wait_until(lambda: not space.objects(), 120)
    space.cluster.kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=120s")
    wait_until(lambda: "taints" not in space.cluster.kubectl("get", "nodes", "--output=json"))


def test_a_break_in_the_network_between_the_machines(space, tmp_path):
    machine = space.cluster.container_of(space.cluster.machines[1])
    with talking(space, tmp_path) as (lab, _):
        (far,) = (pod["status"]["podIP"] for pod in space.running_pods() if pod["spec"]["nodeName"] == "machine-0")
        subprocess.run(["docker", "exec", machine, "ip", "route", "add", "blackhole", far], check=True)
        try:
            assert_ends_unknown(lab, "passes no packet between node0 and node1")
        finally:
            subprocess.run(["docker", "exec", machine, "ip", "route", "del", "blackhole", far], check=True)


def test_runs_side_by_side_take_turns_under_a_quota(space, tmp_path):
    quota(space, pods=3)
    options = ("--repeat", "3", "-j", "3")
    with LabProcess(tmp_path, space, "barrier()\ntime.sleep(3)", *options) as lab:
        assert lab.process.wait(400) == 0 and "waiting for room" in lab.output, lab.output


def test_runs_side_by_side_are_not_held_to_this_machines_cores(space, tmp_path):
    options = ("--repeat", "3", "-j", "3", "--nodes", "1", "--ranks-per-node", "2")
    with LabProcess(tmp_path, space, "time.sleep(600)", *options, wrapper=["taskset", "1"]) as lab:
        wait_until(lambda: sum(pod["spec"]["hostname"] == "node0" for pod in space.running_pods()) == 3, 120)
        assert f"context distlab-test, namespace {space.namespace.name}" in lab.output


def test_pytest_workers_each_have_a_cluster(space, tmp_path):
    scenario = {
        "cluster": {"image": space.image(), "nodes": 1},
        "jobs": {"main": {"command": "true", "launcher": "env"}},
    }
    for name in ("one", "two"):
        (tmp_path / f"{name}.scenario.yaml").write_text(json.dumps(scenario))
    argv = [sys.executable, "-m", "pytest", "--distlab-runtime=kubernetes"]
    both, one = (subprocess.getoutput(f"cd '{tmp_path}' && {shlex.join(argv)} {more}") for more in ("-n 2", "-k one"))
    assert "2 passed" in both and f"namespace {space.namespace.name}" in one, both + one


def test_doctor_says_what_the_policy_allows(space):
    done = subprocess.run([sys.executable, "-m", "distlab", "doctor", "--runtime=kubernetes"], capture_output=True)
    assert done.returncode == 0 and b"allows no root" in done.stdout and not space.objects(), done.stdout
