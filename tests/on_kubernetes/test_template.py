"""The pod template, as it is read and as it goes into a pod."""

import re
from pathlib import Path

import pytest
from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.runtimes.kubernetes import objects
from distlab.runtimes.kubernetes.objects import PodPlan, Powers
from distlab.runtimes.kubernetes.template import Template, read_template, read_wait_s
from distlab.runtimes.registry import candidates, to_look_at

PAGE = Path(__file__).parents[2] / "docs/how-to/kubernetes-runtime.md"
MANUAL = re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.S)[1]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "pod.yaml").write_bytes(text.encode(encoding))
    return read_template(Caller({"DISTLAB_POD_TEMPLATE": "pod.yaml"}, tmp_path))


def pod_of(template, **plan):
    return objects.pod(PodPlan("node0", "image", "python", Powers((1000, 1000)), **plan), "run", template)["spec"]


def test_the_manuals_example_reaches_the_pod_and_the_claim(tmp_path):
    spec = pod_of(template := read(tmp_path, MANUAL), ranks=2, gpus=2)
    assert (spec["nodeSelector"], spec["imagePullSecrets"]) == ({"pool": "gpu"}, [{"name": "registry"}])
    limits = {"memory": "32Gi", "nvidia.com/gpu": 2}
    assert spec["containers"][0]["resources"] == {"requests": {"cpu": 8}, "limits": limits}
    assert objects.claim(template)["spec"] == {
        "storageClassName": "filer",
        "resources": {"requests": {"storage": "100Gi"}},
        "accessModes": ["ReadWriteMany"],
    }


def test_with_no_template_a_pod_asks_for_its_ranks_and_has_no_power():
    (container,) = (spec := pod_of(Template(), ranks=4, timeout_s=60))["containers"]
    assert container["resources"] == {"requests": {"cpu": "800m", "memory": "2176Mi"}}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert spec["activeDeadlineSeconds"] == 60 + 12 * 3600 and not spec["automountServiceAccountToken"]


def test_the_lab_decides_what_runs_and_a_survey_waits_for_no_device(tmp_path):
    own = "{image: other, args: [x], resources: {limits: {cpu: 8, rdma/ib: 1}}}"
    template = read(tmp_path, f"spec: {{restartPolicy: Always, containers: [{own}]}}")
    (container,) = (spec := pod_of(template))["containers"]
    assert (spec["restartPolicy"], container["image"], "args" in container) == ("Never", "image", False)
    assert container["resources"] == {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "1"}}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (MANUAL.replace("\n", "\r\n"), "utf-8-sig"),
        (MANUAL, "utf-16"),
        (f"---\napiVersion: v1\nkind: Pod\nmetadata:\n  name: mine\n{MANUAL}\n---\n", "utf-8"),
        (MANUAL.replace("  nodeSelector: ", "  affinity:\n  nodeSelector:\u00a0"), "utf-8"),
    ],
)
def test_as_people_save_it(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == read(tmp_path, MANUAL)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("spec: {a: [}", "pod.yaml:1"),
        ("tolerations: []", "may belong under `spec`"),
        ("kind: pod", "did you mean Pod"),
        ("- a", "may hold a Pod"),
        ("spec: text", "must be mappings"),
        ("spec: {hostNetwork: true}", "ports of its own"),
        ("spec: {containers: [{}, {}]}", "just one"),
        ("spec: {securityContext: root}", "`securityContext` must be a mapping"),
        ("spec: {a: 1}\n---\nspec: {b: 1}", "more than one Pod"),
    ],
)
def test_a_bad_one_is_refused(tmp_path, text, words):
    with pytest.raises(ScenarioError, match=words):
        read(tmp_path, text)


def test_bad_variables_are_refused(tmp_path):
    with pytest.raises(ScenarioError, match="absent is no file"):
        read_template(Caller({"DISTLAB_POD_TEMPLATE": "absent"}, tmp_path))
    with pytest.raises(ScenarioError, match="number of seconds"):
        read_wait_s(Caller({"DISTLAB_KUBERNETES_WAIT": "soon"}, tmp_path))


def test_it_is_used_only_when_asked_for(tmp_path):
    plain, asking = Caller({}, tmp_path), Caller({"DISTLAB_RUNTIME": "kubernetes"}, tmp_path)
    unasked = [*candidates(None, plain, True), *candidates("auto", asking, has_image=True), *to_look_at(None, plain)]
    assert "kubernetes" not in unasked
    assert candidates(None, asking) == ["kubernetes"] and "kubernetes" in to_look_at(None, asking)
