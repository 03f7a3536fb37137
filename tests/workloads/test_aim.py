import json

import pytest
from support.workloads import copy_scenario, plant

pytestmark = pytest.mark.needs("aim")

CLOSE_EARLY = ("        deadline = time.monotonic() + PATIENCE_S\n", "        deadline = 0\n")
GIVE_UP_SOON = ("PATIENCE_S = 120", "PATIENCE_S = 8")


@pytest.fixture
def job(project):
    return copy_scenario(project, "aim")


def run(job, only_on_rank_0=1, **options):
    """One cell of the matrix."""
    return job.run(job.path, set={"jobs.train.env.WORKERS_ONLY_ON_RANK_0": only_on_rank_0}, **options)


def run_twice(job):
    """A second job starts on the same nodes as soon as the first has ended."""
    train = {"launcher": "env", "ranks_per_node": 1, "command": "python train.py"}
    jobs = {"first": train, "second": {**train, "after": "first"}}
    warm = ["transformers.trainer", "transformers.models.bert.modeling_bert", "aim.distributed_hugging_face"]
    return job.run({"jobs": jobs, "warm": warm})


@pytest.mark.sweep
def test_the_main_host_is_localhost(job):
    plant(job, "tracking.py", 'os.environ["MASTER_ADDR"]', '"localhost"')
    plant(job, "tracking.py", *GIVE_UP_SOON)
    finding = run(job).only("loopback-only", [0])
    assert finding.port == 8788 and finding.message.startswith("rank 2")


@pytest.mark.sweep
def test_a_firewall_closes_the_port_to_other_nodes(job):
    plant(job, "tracking.py", *GIVE_UP_SOON)
    finding = run(job, condition="firewall: [29500, 10000-65535]").only("unreachable", [2])
    assert finding.port == 8788 and "firewall" in finding.message


@pytest.mark.sweep
def test_the_port_is_taken(job):
    finding = run(job, condition="busy-ports: [8788]").only("port-in-use", [0])
    assert (finding.port, finding.source) == (8788, job.line_of("super().__init__", "tracking.py"))


@pytest.mark.sweep
def test_the_port_is_still_in_time_wait_if_rank_zero_ended_first(job):
    plant(job, "tracking.py", *CLOSE_EARLY)
    outlive_rank_zero = "        self.metrics_reporter and self.metrics_reporter.client.recv(1)\n"
    plant(job, "tracking.py", "        self.close()\n", outlive_rank_zero + "        self.close()\n")
    # A worker that writes to the closed connection would reset it, and so end its TIME_WAIT.
    plant(job, "tracking.py", "system_tracking_interval=0.2", "system_tracking_interval=600")
    finding = run_twice(job).only("port-in-use", [0])
    assert (finding.job, finding.port) == ("second", 8788) and "TIME_WAIT" in finding.message


@pytest.mark.sweep
def test_the_port_is_free_for_the_next_run(job):
    run_twice(job).assert_passed()


@pytest.mark.sweep
def test_rank_zero_ends_first_and_loses_late_values(job):
    plant(job, "tracking.py", *CLOSE_EARLY)
    plant(job, "train.py", "0.5 * arguments.process_index", "2 * arguments.process_index")
    failed = run(job, only_on_rank_0=0)
    failed.only("metric-mismatch", [0])
    (lost,) = (each for each in failed.result.findings if "worker_samples" in each.message)
    assert lost.actual < lost.expected
    (dump,) = failed.folder.path.glob("files/*/**/aim_info.json")
    info = json.loads(dump.read_text())
    assert (info["world_size"], info["worker_samples"]) == (4, lost.actual)
    assert all(row["min"] <= row["avg"] + 1e-9 and row["avg"] <= row["max"] + 1e-9 for row in info["metrics"])


@pytest.mark.sweep
def test_a_summary_that_differs_from_the_repository(job):
    plant(job, "tracking.py", "statistics.fmean(values)", "values[-1]")
    failed = run(job)
    failed.only("metric-mismatch", [0])
    assert any("name=loss" in each.message and "metrics.avg" in each.message for each in failed.result.findings)
