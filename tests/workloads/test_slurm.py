import pytest
from distlab.protocol.events import Listened
from support.workloads import copy_scenario, plant

TAKEN_ON_NODE0 = "busy-ports: {ports: [16500], node: node0}"


@pytest.fixture
def job(project):
    """The scenario without its matrix."""
    path = copy_scenario(project, "slurm").path / "scenario.yaml"
    path.write_text(path.read_text().partition("matrix:")[0])
    return project


def run(job, **options):
    return job.run(job.path, **options)


@pytest.mark.parametrize(
    ("options", "fixed_ports"),
    [
        ({"condition": "port-thief"}, {16500}),
        ({"env": {"MASTER_PORT": "23456"}}, {23456}),
        ({"condition": TAKEN_ON_NODE0}, set()),
    ],
)
def test_the_port_is_the_given_one_the_preferred_one_or_another(job, options, fixed_ports):
    passed = run(job, **options).assert_clean()
    assert {each.port for each in passed.events(Listened) if each.requested} == fixed_ports


@pytest.mark.sweep
def test_it_runs_as_one_process_without_slurm(job):
    assert "step 20/20" in run(job, launcher="per-node", nodes=1, ranks_per_node=1).assert_clean().log(0)


@pytest.mark.sweep
def test_master_addr_defaults_to_loopback(job):
    plant(job, "slurm_setup.py", 'get("MASTER_ADDR") or first_host()', 'get("MASTER_ADDR", "127.0.0.1")')
    assert run(job, hang_after=2).only("loopback-only", [0]).port == 16500


def test_each_node_tests_the_port_for_itself(job):
    own_choice = (
        "    with take_port() as probe:\n"
        "        os.environ['MASTER_PORT'] = '16500' if probe.getsockname()[1] == PREFERRED_PORT else '23456'\n"
    )
    given = '    if "MASTER_PORT" in os.environ:\n'
    plant(job, "slurm_setup.py", given, own_choice + given)
    run(job, condition=TAKEN_ON_NODE0, ranks_per_node=[2, 1], hang_after=2).only("rendezvous-mismatch", [2])


def test_the_port_found_free_is_taken_before_use(job):
    plant(job, "slurm_setup.py", ", master_listen_fd=listener.detach()", "")
    plant(
        job,
        "slurm_setup.py",
        "    announce_port(notice, port)\n",
        "    listener.close()\n    announce_port(notice, port)\n",
    )
    assert run(job, condition="port-thief").only("port-race", [0]).port == 16500


def test_the_world_size_comes_from_the_count_of_gpus(job):
    count = 'int(os.environ["SLURM_NNODES"]) * torch.cuda.device_count()'
    plant(job, "slurm_setup.py", 'int(os.environ["SLURM_NTASKS"])', count)
    assert "--gpus simulated" in run(job, gpus="none", hang_after=2).unknown()
    run(job, gpus="simulated").assert_clean()


def test_a_missing_local_rank_is_taken_for_zero(job):
    plant(job, "train.py", 'Log("logs", steps, rank)', 'Log("logs", steps, int(os.environ.get("LOCAL_RANK", 0)))')
    plant(job, "train.py", "import time\n", "import os\nimport time\n")
    writers = [each for each in run(job).result.findings if each.kind == "non-zero-writer"]
    assert {rank for each in writers for rank in each.ranks} == {1, 2, 3}


def test_rank_zero_logs_its_own_window(job):
    plant(job, "meters.py", "        if dist.is_initialized():\n", "        if False:\n")
    assert "rank 0" in run(job).only("metric-mismatch", [0]).message.partition("it matches")[2]
