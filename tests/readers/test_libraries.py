"""Readers against files that the real libraries write. Each library writes once and is read once."""

import math
import shutil

import pytest
from support.metrics import MetricRun, points, run_offline

pytestmark = pytest.mark.needs("unshare")


def keep_all(run, folder, leave_out="old"):
    for path in (run.disk() / folder).rglob("*"):
        relative = path.relative_to(run.disk())
        if path.is_file() and not path.is_symlink() and leave_out not in str(relative):
            run.keep(relative)


def copy_cut_short(run, pattern, destination, by=5):
    source = next(run.disk().glob(pattern))
    run.save(f"{destination}/{source.name}", source.read_bytes()[:-by])


TENSORBOARD = """
from tensorboardX import SummaryWriter
from tensorboard.summary import Writer
for folder, base in (("tb/old", 100), ("tb/new", 0)):
    with SummaryWriter(folder) as writer:
        writer.add_text("notes", "hello")
        for step in range(3):
            writer.add_scalar("train/loss", base + step / 2, step * 10)
        writer.add_scalar("bad", float("nan"), 1)
SummaryWriter("tb/blank").close()
writer = Writer("tb/tensors")
writer.add_scalar("lr", 0.25, 7)
writer.close()
"""


def test_tensorboard(tmp_path):
    run = MetricRun(tmp_path, own_process=True)
    run_offline(TENSORBOARD, run.disk())
    keep_all(run, "tb")
    copy_cut_short(run, "tb/new/*", "cut")
    places = [
        ("tb", "train/loss"),
        ("tb", "train.loss"),
        ("tb", "lr"),
        ("tb", "bad"),
        ("tb", "train/los"),
        ("tb/blank", "lr"),
        ("cut", "train/loss"),
        ("tb/old", "train/loss"),
    ]
    loss, dotted, tensor, bad, typo, blank, cut, old = run.read(*({"tensorboard": d, "key": k} for d, k in places))
    assert points(loss) == points(dotted) == [(0, 0), (10, 0.5), (20, 1)]
    assert points(tensor) == [(7, 0.25)]
    assert math.isnan(points(bad)[0][1])
    assert (typo.status, blank.status, cut.status, old.status) == ("missing", "empty", "cut-short", "missing")
    assert "the nearest: train/loss" in typo.detail
    assert run.asked == ["node0"]


WANDB = """
import wandb
for name, base in (("old", 100), ("new", 0)):
    with wandb.init(id=name, settings={"x_disable_stats": True, "x_disable_meta": True}) as run:
        for step in range(3):
            row = {"loss": base + step / 2, "alive peers": 3, "val": {"acc": step}, "long": "x" * 40000}
            run.log(row, step=step * 2)
        run.log({"bad": float("nan")})
        run.summary["best"] = 0.125
"""


def test_wandb(tmp_path):
    run = MetricRun(tmp_path, own_process=True)
    run_offline(WANDB, run.disk())
    keep_all(run, "wandb")
    copy_cut_short(run, "wandb/offline-run-*new/*.wandb", "cut")
    keys = ("loss", "alive peers", "val.acc", "best", "bad", "los")
    loss, peers, nested, best, bad, typo, cut, linked = run.read(
        *({"wandb": "wandb", "key": key} for key in keys),
        {"wandb": "cut", "key": "loss"},
        {"wandb": "wandb/latest-run", "key": "loss"},
    )
    assert points(loss) == points(linked) == [(0, 0), (2, 0.5), (4, 1)]
    assert points(peers) == [(0, 3), (2, 3), (4, 3)]
    assert points(nested) == [(0, 0), (2, 1), (4, 2)]
    assert points(best) == [(None, 0.125)]
    assert math.isnan(points(bad)[0][1])
    assert (typo.status, cut.status) == ("missing", "cut-short")
    assert "the nearest: loss" in typo.detail


AIM = """
import datetime, pathlib, shutil, time
from aim import Run

def track(values, first_step=0, **options):
    run = Run(repo="repo", system_tracking_interval=None, capture_terminal_logs=False, **options)
    for name, context, numbers in values:
        for step, number in enumerate(numbers, first_step):
            run.track(number, name, step, context=context)
    run.close()
    return run.hash

old = track([("loss", {"subset": "train"}, [100.0])])
resumed = track([("lr", {}, [100.0])])
shutil.copytree("repo", "../project/repo")
pathlib.Path("facts").write_text(f"{old} {datetime.datetime.now(datetime.timezone.utc).isoformat()}")
track([("lr", {}, [0.5])], 1, run_hash=resumed)
track([("loss", {"subset": "train"}, map(float, range(20))), ("loss", {"subset": "val", "n": 1}, [7.0])])
"""


def test_aim(tmp_path):
    run = MetricRun(tmp_path, own_process=True)
    run_offline(AIM, run.disk())
    old, run.history.run.started_at = (run.disk() / "facts").read_text().split()
    keep_all(run, "repo", leave_out=old)
    train, val, both, resumed, typo, elsewhere = run.read(
        {"aim": "repo", "key": "loss", "context": {"subset": "train"}},
        {"aim": "repo/.aim", "key": "loss", "context": {"subset": "val"}},
        {"aim": ".", "key": "loss"},
        {"aim": "repo", "key": "lr"},
        {"aim": "repo", "key": "los"},
        {"aim": "repo", "key": "loss", "context": {"subset": "test"}},
    )
    assert points(train) == [(step, step) for step in range(20)]
    assert points(val) == [(0, 7)]
    assert len({sample["group"] for sample in both.samples}) == 2
    assert points(resumed) == [(1, 0.5)]
    assert typo.status == elsewhere.status == "missing"
    assert "the nearest: loss" in typo.detail
    assert '{"subset": "train"}' in elsewhere.detail


TUNE = """
import json, os
from unittest import mock
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial
from ray.tune.logger import JsonLoggerCallback
from ray.tune.utils.serialization import TuneFunctionEncoder

def experiment(name, outcomes):
    storage, logger, states = StorageContext(os.path.abspath("results"), name), JsonLoggerCallback(), []
    for index, (status, scores) in enumerate(outcomes):
        trial = Trial("train", trial_id=f"{name}{index}", config={"lr": index}, stub=True, storage=storage)
        trial.create_placement_group_factory()
        trial.init_local_path()
        logger.log_trial_start(trial)
        for iteration, score in enumerate(scores, 1):
            result = {"score": score, "val": {"acc": score / 2}, "training_iteration": iteration}
            trial.run_metadata.last_result = result
            logger.log_trial_result(iteration, trial, result)
        logger.log_trial_end(trial)
        trial.set_status(status)
        trial.run_metadata.invalidate_cache()
        states.append(trial.get_json_state())
    with open(f"results/{name}/experiment_state-2025-01-01_00-00-00.json", "w") as file:
        json.dump({"trial_data": states, "runner_data": {}, "stats": {}}, file, cls=TuneFunctionEncoder)

# Without a cluster there is no session folder to stage in, so the logger writes to the storage itself.
staging = property(lambda storage: storage.experiment_fs_path)
with mock.patch.object(StorageContext, "experiment_driver_staging_path", staging):
    experiment("old", [("TERMINATED", [100])])
    experiment("new", [("TERMINATED", [1, 2]), ("TERMINATED", [5, 4]), ("ERROR", [9]), ("ERROR", [])])
"""


def test_tune(tmp_path):
    run = MetricRun(tmp_path, own_process=True)
    run_offline(TUNE, run.disk())
    shutil.copytree(run.disk() / "results/new", run.disk() / "cut")
    for results in (run.disk() / "cut").glob("*new0*/result.json"):
        results.write_bytes(results.read_bytes()[:-5])
    keep_all(run, "results")
    keep_all(run, "cut")
    finished = {"tune": "results", "where": {"status": "TERMINATED"}}
    trials, done, paused, scores, nested, typo, bad_filter, cut = run.read(
        {"tune": "results"},
        finished,
        {"tune": "results", "where": {"status": "PAUSED"}},
        {**finished, "key": "score"},
        {"tune": "results", "key": "val/acc", "where": {"config.lr": 2}},
        {"tune": "results", "key": "scor"},
        {"tune": "results", "where": {"statu": "ERROR"}},
        {"tune": "cut", "key": "score"},
    )
    assert [len(points(reading)) for reading in (trials, done, paused)] == [4, 2, 0]
    assert points(scores) == [(1, 1), (2, 2), (1, 5), (2, 4)]
    assert [sample["group"] for sample in scores.samples] == ["trial new0"] * 2 + ["trial new1"] * 2
    assert points(nested) == [(1, 4.5)]
    assert "the nearest: score" in typo.detail
    assert "the nearest: status" in bad_filter.detail
    assert cut.status == "cut-short"
