"""Aim's distributed callback, kept open until the last worker is done, and a summary of its run."""

import math
import os
import statistics
import time
from typing import Any

import distlab
from accelerate.utils import get_cpu_distributed_information
from aim import Repo, Run
from aim.distributed_hugging_face import AimCallback
from aim.sdk.index_manager import RepoIndexManager

PATIENCE_S = 120


class Tracking(AimCallback):
    def __init__(self, repo: str) -> None:
        super().__init__(
            repo=repo,
            main_addr=os.environ["MASTER_ADDR"],
            main_port=int(os.environ.get("AIM_PORT", "8788")),
            workers_only_on_rank_0=os.environ.get("WORKERS_ONLY_ON_RANK_0", "1") == "1",
            # The callback fails on the workers if it is left to find this out itself.
            distributed_information=get_cpu_distributed_information(),
            connection_timeout=PATIENCE_S,
            system_tracking_interval=0.2,
            # That would store the environment, secrets included, in the run.
            log_system_params=False,
        )
        distlab.record("is_reporting", int(self.metrics_reporter is not None))
        if self.metrics_reporter:
            record_samples(self.metrics_reporter.tracker)

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        """Aim would close the run here, and drop whatever slower workers send later. See `finish`."""

    def finish(self) -> None:
        # Workers hang up first. That also leaves TIME_WAIT on their side, and the port free for the next run.
        deadline = time.monotonic() + PATIENCE_S
        while self.metrics_receiver and self.metrics_receiver.clients and time.monotonic() < deadline:
            time.sleep(0.05)
        self.close()


def record_samples(tracker: Any) -> None:
    """Tells the lab what a worker sends, to compare with what arrives."""
    send = tracker._track

    def record_and_send(sample: Any) -> None:
        distlab.record("cpu", sample.system["cpu"])
        send(sample)

    tracker._track = record_and_send


def summarize(repo_path: str, run_hash: str) -> list[dict[str, Any]]:
    repo = Repo(repo_path)
    # A closed run reads as empty until it is indexed.
    RepoIndexManager.get_index_manager(repo).index(run_hash)
    rows = []
    for metric in Run(run_hash, repo=repo, read_only=True).metrics():
        values = [each for each in metric.values.values_list() if each is not None and not math.isnan(each)]
        if values:
            numbers = {"count": len(values), "avg": statistics.fmean(values), "min": min(values), "max": max(values)}
            rows.append({"name": metric.name, "context": metric.context.to_dict(), **numbers})
    return rows
