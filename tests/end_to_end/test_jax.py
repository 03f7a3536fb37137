"""Real JAX, which is only ever imported inside nodes."""

import textwrap

import pytest
from distlab.protocol.events import Joined
from support.manifests import save, train_job

pytestmark = pytest.mark.needs("jax")

TRAIN = """
import os, sys, jax, numpy
from jax.experimental import multihost_utils

{initialize}
total = multihost_utils.process_allgather(numpy.array(jax.process_index())).sum()
print("total", total)
if jax.process_index() in {writers}:
    open("model.npz", "w").write("weights")
multihost_utils.sync_global_devices("saved")
"""
TORCH_CHECKS = {"data", "replicas", "collectives"}


def write(project, initialize, writers):
    project.write("train.py", TRAIN.format(initialize=textwrap.dedent(initialize), writers=writers))


def test_under_slurm_a_bare_initialize_finds_its_peers_and_a_second_writer_is_named(project):
    write(project, "jax.distributed.initialize()", (0, 3))
    run = project.run(command="python train.py", launcher="slurm", ranks_per_node=2, rank_zero_only=["model.npz"])
    assert run.only("non-zero-writer", [3]).source == project.line_of("model.npz", "train.py")
    assert "total 6" in run.log(2) and len(run.events(Joined)) == 4


def test_processes_that_a_script_starts_are_the_ranks_that_jax_says(project):
    """The numbers run against the nodes' order, so no launcher could have guessed them."""
    write(project, "jax.distributed.initialize('node1:1234', 4, int(sys.argv[1]))", (0, 3))
    project.write(
        "start.sh", "python train.py $((3 - 2 * NODE_RANK)) &\npython train.py $((2 - 2 * NODE_RANK)) && wait"
    )
    run = project.run(command="sh start.sh", launcher="per-node", ranks_per_node=2, rank_zero_only=["model.npz"])
    assert run.only("non-zero-writer", [3]).nodes == ["node0"]
    assert "total 6" in run.log(1)


def test_a_correct_train_job_passes_and_the_checks_of_torch_are_not_checked(project):
    names = (
        "os.environ['JAX_COORDINATOR_ADDRESS'], int(os.environ['JAX_NUM_PROCESSES']), int(os.environ['JAX_PROCESS_ID'])"
    )
    write(project, f"jax.distributed.initialize({names})", (0,))
    manifest = save(project.path / "job.yaml", train_job("jax-distributed", command=["python", "/app/train.py"]))
    # Where JAX can import the Kubernetes client, it looks for the API server, of which a simulated pod has none.
    assert "no API server is there" in project.run(manifest).unknown()
    project.write("kubernetes.py", "raise ImportError")
    result = project.run(manifest, audit={"clusters": False}).assert_passed().result
    assert {each.name for each in result.checks} == {"run", "files", "ports"}
    reasons = {each.name: each.reason for each in result.not_checked}
    assert reasons.keys() >= TORCH_CHECKS | {"resume", "gradients", "evaluation"}
    assert all("torch" in reason for reason in reasons.values()), reasons


@pytest.mark.sweep
def test_a_pod_that_asks_the_api_server_for_its_peers_is_unknown(project):
    write(project, "jax.distributed.initialize()", ())
    manifest = save(project.path / "job.yaml", train_job("jax-distributed", command=["python", "train.py"]))
    assert "no API server" in project.run(manifest).unknown()


@pytest.mark.sweep
def test_a_read_after_one_of_jaxs_barriers_is_no_race(project):
    numbers = "int(os.environ['WORLD_SIZE']), int(os.environ['RANK'])"
    write(project, f"jax.distributed.initialize(os.environ['MASTER_ADDR'] + ':1234', {numbers})", (0,))
    project.write("train.py", (project.path / "train.py").read_text() + "print(open('model.npz').read())")
    assert "weights" in project.run(command="python train.py", launcher="env", shared=["."]).assert_clean().log(1)


def test_worlds_of_one_are_a_mismatch(project):
    write(project, "jax.distributed.initialize('localhost:1234', 1, 0)", ())
    assert (
        "joined as rank 0" in project.run(command="python train.py", launcher="per-node").only("world-mismatch").message
    )


def test_a_crash_is_blamed_on_its_rank_and_not_on_those_that_wait(project):
    write(project, "jax.distributed.initialize()\njax.devices()\nassert jax.process_index() != 1", ())
    run = project.run(command="python train.py", launcher="slurm", timeout=100)
    assert run.only("rank-failed", [1]).source == project.line_of("assert", "train.py")
