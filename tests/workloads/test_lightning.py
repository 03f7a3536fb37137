import json

import pytest
from support.workloads import copy_scenario, plant


@pytest.fixture
def job(project):
    return copy_scenario(project, "lightning")


def run(job, **options):
    """Under `env` the lab starts every rank itself, so all can be forked warm."""
    command = "python train.py --nodes 2 --devices 2"
    return job.run(job.path, launcher="env", command=command, warm=["lightning"], **options)


def telemetry(finished):
    """Each node's dump."""
    files = finished.folder.path / "files"
    return {path.relative_to(files).parts[0]: json.loads(path.read_text()) for path in files.rglob("telemetry.json")}


def test_rank_zero_alone_dumps_the_telemetry_of_a_finished_fit(job):
    dumps = telemetry(run(job).assert_clean())
    assert list(dumps) == ["node0"]
    dump = dumps["node0"]
    assert (dump["status"], dump["machine"]["host"], dump["world_size"]) == ("finished", "node0", 4)
    assert dump["started"] <= dump["stopped"] and dump["disk"]["total"] > 0


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.sweep), 3])
def test_an_exception_in_a_step_leaves_the_dump_on_node0(job, rank):
    step = "        loss = self.loss_on(batch)\n"
    mistake = f'        assert (self.global_rank, self.global_step) != ({rank}, 2), "bad batch"\n'
    plant(job, "train.py", step, mistake + step)
    failed = run(job)
    assert failed.only("rank-failed", [rank]).source == job.line_of("bad batch", "train.py")
    dumps = telemetry(failed)
    assert list(dumps) == ["node0"] and dumps["node0"]["status"] == "failed"
    assert ("bad batch" in dumps["node0"]["error"]) == (rank == 0)


def test_log_dir_read_on_rank_zero_alone_hangs(job):
    plant(job, "telemetry.py", "folder = self.folder", "folder = Path(trainer.log_dir)  # alone")
    finding = run(job, hang_after=2).only("hang", [0])
    assert finding.source == job.line_of("# alone", "telemetry.py")


@pytest.mark.sweep
def test_the_hang_is_named_among_ranks_that_lightning_starts_itself(job):
    plant(job, "telemetry.py", "folder = self.folder", "folder = Path(trainer.log_dir)  # alone")
    finding = job.run(job.path, hang_after=5).only("hang", [0])
    assert finding.source == job.line_of("# alone", "telemetry.py")


def test_a_metric_without_sync_dist_is_rank_zeros_only(job):
    plant(job, "train.py", "batch_size=float(size), sync_dist=True", "batch_size=float(size)")
    finding = run(job).only("metric-mismatch", [0])
    assert "val_loss" in finding.message and "it matches rank 0's" in finding.message


@pytest.mark.sweep
def test_lightning_rounds_whole_batch_sizes_when_it_syncs_them(job):
    plant(job, "train.py", "float(size)", "size")
    finding = run(job).only("metric-mismatch", [0])
    assert finding.actual / finding.expected == pytest.approx(101 / 100)


@pytest.mark.sweep
def test_telemetry_from_each_nodes_first_rank(job):
    plant(job, "telemetry.py", "not trainer.is_global_zero", "trainer.local_rank != 0")
    assert run(job).only("non-zero-writer", [2]).source == job.line_of("write_text", "telemetry.py")


@pytest.mark.sweep
def test_a_trainer_that_is_not_told_of_the_other_node(job):
    """Started once on each node, as in the scenario. With one device each, no rank has to start cold."""
    options = {"ranks_per_node": 1, "warm": ["lightning"], "set": {"checks": {}}}
    assert "world-mismatch" in job.run(job.path, command="python train.py --nodes 1", **options).kinds
