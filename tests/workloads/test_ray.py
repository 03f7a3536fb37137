"""The ray launcher, on programs that are not the bundled scenario."""

from importlib.metadata import version

import pytest
from distlab.checks.failure.lab_limits import outside_contacts
from distlab.protocol.events import Joined, Labelled, Recorded
from distlab.protocol.versions import numbers

TASKS = """
import socket, time, ray

def on(node):
    (found,) = [each for each in ray.nodes() if each["NodeManagerHostname"] == node and each["Alive"]]
    return {"resources": {"node:" + found["NodeManagerAddress"]: 0.01}}
"""
TRAIN = """
import os, socket, time, distlab, ray, ray.train, ray.train.torch, torch, torch.distributed as dist

def fit(loop, use_gpu=False, **run):
    return ray.train.torch.TorchTrainer(
        loop,
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(storage_path=os.path.abspath("results"), **run),
    ).fit()
"""
LEARNING = """
    def loop():
        rank = ray.train.get_context().get_world_rank()
        model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            loss = model(torch.randn(8, 4).to(ray.train.torch.get_device())).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        distlab.record("loss", loss.item())
        total = loss.detach().clone()
        dist.all_reduce(total)
        print("device", ray.train.torch.get_device(), "backend", dist.get_backend())
        os.makedirs(f"checkpoint{rank}")
        torch.save(model.state_dict(), f"checkpoint{rank}/model.pt")
        saved = ray.train.Checkpoint.from_directory(f"checkpoint{rank}") if rank == 0 else None
        ray.train.report({"loss": total.item() / 2}, checkpoint=saved)

    result = fit(loop, use_gpu=torch.cuda.is_available())
    open("report.json", "w").write('{"loss": %r}' % result.metrics["loss"])
"""
MEAN_LOSS = {"published": {"json": "report.json", "key": "loss"}, "equals": {"mean": {"recorded": "loss"}}}


def run_driver(project, body, prelude=TASKS, job=None, cluster=None, **scenario):
    project.write("job.py", body)
    project.write("job.py", prelude.lstrip() + (project.path / "job.py").read_text())
    jobs = {"main": {"launcher": "ray", "command": "python job.py", **(job or {})}}
    return project.run({"cluster": {"shared": ["results"], **(cluster or {})}, "jobs": jobs, **scenario})


def by_kind(run):
    return {finding.kind: finding for finding in run.result.findings}


@pytest.mark.parametrize(
    "project_on_each_runtime", ["namespaces", pytest.param("docker", marks=pytest.mark.sweep)], indirect=True
)
def test_findings_name_the_task_or_actor_and_its_node(project_on_each_runtime):
    project = project_on_each_runtime
    body = """
        ray.init(num_cpus=64)
        print("cpus", ray.cluster_resources()["CPU"], "disks", ray.cluster_resources()["disks"])

        @ray.remote
        def export():
            print("exporting on", socket.gethostname())
            open("model.txt", "w").write("from a task")

        @ray.remote(num_cpus=0)
        class Server:
            def serve(self):
                self.socket = socket.create_server(("", 7777))

        @ray.remote
        def score(batch):
            return 1 / len(batch)

        open("model.txt", "w").write("from the driver")
        ray.get(export.options(**on("node1")).remote())
        server = Server.options(**on("node0")).remote()
        ray.get(server.serve.remote())
        ray.get(score.options(**on("node1")).remote([]))
    """
    checks = {"rank_zero_only": ["model.txt"], "ports": {"allowed": []}}
    run = run_driver(project, body, job={"options": {"resources": {"disks": 2}}}, checks=checks)

    assert run.kinds == ["non-zero-writer", "port-not-allowed", "rank-failed"], repr(run)
    found = by_kind(run)
    assert (
        f"Ray task export on node1 wrote model.txt at {project.line_of('a task')}" in found["non-zero-writer"].message
    )
    assert "Ray actor Server on node0 listened on port 7777" in found["port-not-allowed"].message
    failure = found["rank-failed"]
    assert f"Ray task score on node1 raised ZeroDivisionError at {project.line_of('1 / len')}" in failure.message
    assert (failure.ranks, failure.nodes) == ([], ["node1"])
    assert "cpus 2.0 disks 4.0" in run.log(0)
    assert ["num_cpus" in note.message for note in run.result.notes] == [True]
    assert (run.folder.logs / "main.worker.node1.log").read_text() == "exporting on node1\n"
    assert outside_contacts(run.folder.read_history()) == []


def test_a_task_that_wants_the_drivers_file(project):
    body = """
        ray.init()

        @ray.remote
        def tokenize():
            return open("data/vocabulary.txt").read()

        open("data/vocabulary.txt", "w").write("words")
        ray.get(tokenize.options(**on("node1")).remote())
    """
    project.write("data/corpus.txt", "text")
    finding = run_driver(project, body).only("missing-on-node", ranks=[])
    assert "Ray task tokenize on node1 wanted data/vocabulary.txt" in finding.message
    assert "--shared data" in finding.fix


@pytest.mark.sweep
def test_errors_that_the_driver_handles_are_no_finding_and_a_restarted_node_joins_again(project):
    body = """
        ray.init()

        @ray.remote
        def divide(by):
            return 1 / by, socket.gethostname()

        try:
            ray.get(divide.options(**on("node1")).remote(0))
        except ZeroDivisionError:
            print("handled")
        while sorted(each["Alive"] for each in ray.nodes()) != [False, True, True]:
            time.sleep(0.2)
        print(ray.get(divide.options(**on("node1")).remote(2)))
    """
    run = run_driver(project, body, faults=[{"restart": {"node": "node1"}, "when": {"output": "^handled"}}])
    assert "(0.5, 'node1')" in run.assert_clean().log(0)


def test_an_option_that_ray_refuses_ends_the_run_at_once(project):
    run = run_driver(project, "ray.init()", job={"options": {"num-cpu": 2}})
    assert "--num-cpu" in " ".join(run.only("rank-failed").evidence)


@pytest.mark.sweep
def test_rays_own_timed_tune_run_on_three_nodes(project):
    body = """
        import os
        from ray.tune.utils.release_test_util import ProgressCallback, timed_tune_run

        assert timed_tune_run(
            "three nodes", num_samples=3, results_per_second=2, trial_length_s=2, checkpoint_freq_s=1,
            checkpoint_size_b=1000, storage_path=os.path.abspath("results"), callbacks=[ProgressCallback()],
            reuse_actors=False,
        )
    """
    finished = {"json": "report.json", "key": "trial_states.TERMINATED"}
    metrics = [
        {"published": finished, "equals": 3},
        {"published": finished, "equals": {"count": {"tune": "results", "where": {"status": "TERMINATED"}}}},
    ]
    checks = {"rank_zero_only": ["report.json"], "metrics": metrics}
    job = {"env": {"TEST_OUTPUT_JSON": "report.json"}}
    run = run_driver(project, body, prelude="", job=job, cluster={"nodes": 3}, checks=checks).assert_clean()
    assert {each.node for each in run.events(Labelled) if "Tune trial" in each.label} == {"node0", "node1", "node2"}


@pytest.mark.sweep
@pytest.mark.parametrize("gpus", ["none", "simulated"])
def test_ray_trains_workers_are_ranks_on_different_nodes(project, gpus):
    checks = {"rank_zero_only": ["report.json", "results/**/model.pt"], "metrics": [MEAN_LOSS], "replicas": True}
    run = run_driver(project, LEARNING, TRAIN, cluster={"gpus": gpus}, checks=checks).assert_clean()
    joined = run.events(Joined)
    assert (sorted(each.rank for each in joined), {each.node for each in joined}) == ([0, 1], {"node0", "node1"})
    assert run.log(1).count("device cuda:0 backend nccl" if gpus == "simulated" else "device cpu backend gloo") == 1
    assert "dashboard" not in repr(run)


@pytest.mark.sweep
def test_a_train_worker_that_fails_again_after_a_restart(project):
    body = """
        import os

        model = os.path.abspath("model.txt")

        def loop():
            open(model, "w").write("every worker's")
            dist.barrier()
            if ray.train.get_context().get_world_rank() == 1:
                raise ValueError("bad batch")
            dist.barrier()

        fit(loop, failure_config=ray.train.FailureConfig(max_failures=1))
    """
    run = run_driver(project, body, TRAIN, checks={"rank_zero_only": ["model.txt"]})
    assert run.kinds == ["non-zero-writer", "rank-failed"], repr(run)
    found = by_kind(run)
    assert found["non-zero-writer"].ranks == found["rank-failed"].ranks == [1], repr(run)
    assert f"Ray Train worker) raised ValueError at {project.line_of('bad batch')}" in found["rank-failed"].message


@pytest.mark.sweep
def test_train_workers_that_wait_for_each_other(project):
    body = """
        def loop():
            dist.recv(torch.zeros(1), src=1 - dist.get_rank())

        fit(loop)
    """
    finding = run_driver(project, body, TRAIN, hang_after=5).only("hang", ranks=[0, 1])
    assert f"recv at {project.line_of('dist.recv')}" in finding.message


def train_version(is_v2):
    """The first version takes a CPU for its trainer."""
    return {"env": {"RAY_TRAIN_V2_ENABLED": is_v2}, "ranks_per_node": 1 if is_v2 == "1" else [2, 1]}


WAITS_IN_TRAIN = {
    "a barrier and a recv": ("dist.barrier() if rank else dist.recv(torch.zeros(1), 1)", "recv"),
    "a barrier and a report": (
        "dist.barrier() if rank else [ray.train.report({}) for _ in range(3)]",
        "ray.train.report",
    ),
    "a barrier and a return": ("rank or dist.barrier()", "barrier"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("is_v2", ["0", "1"])
@pytest.mark.parametrize("waits", WAITS_IN_TRAIN)
def test_a_wait_in_either_version_of_train_is_a_hang(project, waits, is_v2):
    line, call = WAITS_IN_TRAIN[waits]
    body = f"""
        def loop():
            rank = dist.get_rank()
            ray.train.report({{}})
            {line}

        fit(loop)
    """
    run = run_driver(project, body, TRAIN, job=train_version(is_v2), hang_after=5)
    assert f"rank 0 waits in {call} at {project.line_of(line)}" in run.only("hang", ranks=[0, 1]).message


@pytest.mark.sweep
@pytest.mark.parametrize("is_v2", ["0", "1"])
def test_a_train_worker_that_reports_or_returns_late_is_no_hang(project, is_v2):
    body = """
        def loop():
            for _ in range(2):
                time.sleep(4 * dist.get_rank())
                ray.train.report({})
            time.sleep(4 * dist.get_rank())

        fit(loop)
    """
    run_driver(project, body, TRAIN, job=train_version(is_v2), hang_after=2).assert_passed()


def test_train_workers_are_stopped_at_a_step_and_their_collectives_compared(project):
    body = """
        def loop():
            model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(1, 1000):
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
                distlab.record("step", step)
                ray.train.report({})

        fit(loop)
    """
    default = train_version("1" if numbers(version("ray")) >= (2, 51) else "0")
    run = run_driver(project, body, TRAIN, job=default, until={"step": 4}).assert_passed()
    assert "every rank had taken optimizer step 4" in run.result.check("run").summary
    assert run.result.check("collectives").summary.startswith("2 ranks agreed on")
    assert sorted(each.value for each in run.events(Recorded)) == [1, 1, 2, 2, 3, 3]
