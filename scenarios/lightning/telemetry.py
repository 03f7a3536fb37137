"""A callback that keeps telemetry.json in the logger's folder up to date."""

import json
import os
import platform
import shutil
from datetime import datetime, timezone
from pathlib import Path

from lightning import Callback, LightningModule, Trainer


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Telemetry(Callback):
    def __init__(self) -> None:
        self.folder: Path | None = None
        self.times: dict[str, str] = {}

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        # Reading log_dir is a broadcast. Every rank must do it, and no exception handler may.
        self.folder = Path(trainer.log_dir)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.times = {"started": now()}
        self.dump(trainer, status="running")

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.times["stopped"] = now()
        self.dump(trainer, status="finished")

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.times["stopped"] = now()
        self.dump(trainer, status="failed", error=repr(exception))

    def dump(self, trainer: Trainer, **facts: str) -> None:
        if not trainer.is_global_zero or self.folder is None:
            return
        folder = self.folder
        folder.mkdir(parents=True, exist_ok=True)
        machine = {"host": platform.node(), "system": platform.platform(), "cpus": os.cpu_count()}
        disk = shutil.disk_usage(folder)._asdict()
        report = {**facts, **self.times, "world_size": trainer.world_size, "machine": machine, "disk": disk}
        (folder / "telemetry.json").write_text(json.dumps(report, indent=2))
