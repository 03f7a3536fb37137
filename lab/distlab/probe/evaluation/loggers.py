"""Follows the values that a process gives to TensorBoard, wandb, Aim, Lightning and `distlab.record`."""

from __future__ import annotations

import json
from typing import Any

from distlab.probe import channel
from distlab.probe.evaluation.publishing import log
from distlab.probe.patching import before_call, when_imported
from distlab.protocol.events import Recorded

_LIGHTNINGS = "trainer.connectors.logger_connector.logger_connector"


def install() -> None:
    for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        when_imported(name, _follow_tensorboard)
    when_imported("wandb.sdk.wandb_run", lambda module: before_call(module.Run, "log", _on_wandb_log))
    when_imported("wandb.sdk.wandb_summary", _follow_wandb_summary)
    when_imported("aim.sdk.run", lambda module: before_call(module.Run, "track", _on_aim_track))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.{_LIGHTNINGS}", _follow_lightning)
    before_call(channel, "emit", _on_events)


def _follow_tensorboard(module: Any) -> None:
    def on_scalar(_: object, tag: str, scalar_value: object, *args: object, **kwargs: object) -> None:
        log("TensorBoard", {tag: scalar_value})

    def on_scalars(_: object, main_tag: str, tag_scalar_dict: object, *args: object, **kwargs: object) -> None:
        log("TensorBoard", {main_tag: tag_scalar_dict})

    before_call(module.SummaryWriter, "add_scalar", on_scalar)
    before_call(module.SummaryWriter, "add_scalars", on_scalars)


def _on_wandb_log(_: object, data: object = None, *args: object, **kwargs: object) -> None:
    log("wandb", data)


def _follow_wandb_summary(module: Any) -> None:
    before_call(module.SummaryDict, "update", lambda _, d: log("wandb's summary", d))
    before_call(module.SummaryDict, "__setitem__", lambda _, key, val: log("wandb's summary", {key: val}))


def _on_aim_track(_: object, value: object = None, name: str | None = None, *args: object, **kwargs: Any) -> None:
    context = kwargs.get("context")
    logger = f"Aim {json.dumps(context, sort_keys=True, default=str)}" if context else "Aim"
    log(logger, {name: value} if name else value)


def _follow_lightning(module: Any) -> None:
    """Its progress bar and its checkpoints use rank 0's values, with or without a logger."""

    def on_end(connector: Any, metrics: object) -> None:
        if connector.trainer.is_global_zero and not connector.trainer.sanity_checking:
            log("Lightning's log", metrics)

    if hasattr(getattr(module, "_LoggerConnector", None), "log_eval_end_metrics"):
        before_call(module._LoggerConnector, "log_eval_end_metrics", on_end)


def _on_events(*events: object) -> None:
    # A value with a weight is a rank's own part.
    for event in events:
        if isinstance(event, Recorded) and event.weight is None:
            log("distlab.record", {event.name: event.value})
