"""A timed Tune experiment. This is the driver: it joins the Ray cluster, and alone writes the report."""

import argparse
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import pyarrow.fs
import ray
from ray import tune
from trainables import DurableTrainable, function_trainable, load

REPORT = Path(os.environ.get("TEST_OUTPUT_JSON", "out/report.json"))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", default="results", help="s3://BUCKET, or a folder that every node shares")
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--results-per-second", type=float, default=4)
    parser.add_argument("--trial-seconds", type=float, default=1)
    parser.add_argument("--checkpoint-seconds", type=float, default=0.5)
    parser.add_argument("--checkpoint-bytes", type=int, default=10_000)
    parser.add_argument("--budget-seconds", type=float, default=300)
    parser.add_argument("--max-failures", type=int, default=0, help="a lost node counts as a trial's failure")
    parser.add_argument("--reuse-actors", action="store_true", help="do not start a process for each trial")
    return parser.parse_args()


def write_report(report):
    """Whoever watches the file never sees half of it."""
    REPORT.parent.mkdir(parents=True, exist_ok=True)
    draft = REPORT.with_suffix(".tmp")
    draft.write_text(json.dumps(report | {"last_update": time.time()}, indent=2))
    draft.replace(REPORT)


class Progress(tune.Callback):
    """Callbacks run on the driver."""

    def __init__(self, period_s=2):
        self.period_s, self.due = period_s, 0.0
        self.trials = []

    @property
    def trial_states(self):
        return dict(Counter(trial.status for trial in self.trials))

    def on_step_end(self, iteration, trials, **info):
        self.trials = trials
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + self.period_s
            write_report({"iteration": iteration, "trial_states": self.trial_states})


def open_storage(storage):
    """The file system, and the path in it. S3 is reached through the usual AWS_* variables."""
    if not storage.startswith("s3://"):
        return None, os.path.abspath(storage)
    s3 = pyarrow.fs.S3FileSystem(
        endpoint_override=os.environ.get("AWS_ENDPOINT_URL"),
        region=os.environ.get("AWS_REGION"),
        allow_bucket_creation=True,
    )
    return s3, storage.removeprefix("s3://")


def make_tuner(args, progress):
    s3, path = open_storage(args.storage)
    checkpoint_every = max(1, round(args.checkpoint_seconds * args.results_per_second))
    checkpoints = tune.CheckpointConfig(checkpoint_frequency=checkpoint_every, checkpoint_at_end=True) if s3 else None
    return tune.Tuner(
        DurableTrainable if s3 else function_trainable,
        param_space={
            "lr": tune.loguniform(1e-3, 1e-2),
            "steps": max(1, round(args.trial_seconds * args.results_per_second)),
            "results_per_second": args.results_per_second,
            "checkpoint_every": checkpoint_every,
            "checkpoint_bytes": args.checkpoint_bytes,
        },
        tune_config=tune.TuneConfig(
            metric="score", mode="max", num_samples=args.trials, reuse_actors=args.reuse_actors
        ),
        run_config=tune.RunConfig(
            name="timed",
            storage_path=path,
            storage_filesystem=s3,
            checkpoint_config=checkpoints,
            failure_config=tune.FailureConfig(max_failures=args.max_failures),
            callbacks=[progress],
            verbose=0,
        ),
    )


def summarise(results):
    """What the finished trials achieved. The best one's checkpoint is read back from the storage."""
    finished = [result for result in results if not result.error]
    if not finished:
        return {}
    best = max(finished, key=lambda result: result.metrics["score"])
    with best.checkpoint.as_directory() as folder:
        _, saved_step = load(folder)
    return {
        "best_score": best.metrics["score"],
        "best_checkpoint_step": saved_step,
        "nodes_used": len({result.metrics["hostname"] for result in finished}),
        "trials_resumed": sum(result.metrics["first_step"] > 0 for result in finished),
    }


def main():
    args = parse_arguments()
    # Workers are started by their own node's Ray, and inherit nothing from the driver.
    credentials = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    ray.init(runtime_env={"env_vars": credentials})

    progress = Progress()
    began = time.monotonic()
    results = make_tuner(args, progress).fit()
    time_taken = time.monotonic() - began
    write_report({"time_taken": time_taken, "trial_states": progress.trial_states, **summarise(results)})

    # fit() returns normally whatever became of the trials.
    if results.errors:
        sys.exit(f"{len(results.errors)} of {len(results)} trials failed")
    if time_taken > args.budget_seconds:
        sys.exit(f"took {time_taken:.1f} s, and the budget is {args.budget_seconds:g} s")
    print(f"{len(results)} trials finished in {time_taken:.1f} s")


if __name__ == "__main__":
    main()
