"""Says which processes are Ray's workers, what each one runs, and what it raised."""

from __future__ import annotations

import os
import sys

from distlab.probe import channel, exceptions
from distlab.probe.patching import Owner, before_call, guarded, when_imported
from distlab.probe.torch import process_group
from distlab.protocol.events import Identified, Joining, Labelled
from distlab.protocol.pipes import output_pipe
from distlab.protocol.probe_channel import Hello

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Lines that a worker prints for Ray's log monitor alone.
_MARKERS = (":job_id:", ":task_name:", ":actor_name:", ":task_attempt_start:", ":task_attempt_end:")
EVIDENCE = (Identified, Joining)

_label: str | None = None
_is_worker = _has_lasting_label = False


def install() -> None:
    when_imported("ray._private.worker", lambda module: before_call(module.Worker, "main_loop", _become_worker))
    when_imported("ray.train.v2._internal.execution.worker_group.worker", _watch_train_worker)
    when_imported("ray.train.v2._internal.execution.worker_group.thread_runner", _watch_train_thread)
    # These are private names of Ray's too, but a verdict can do without them.
    Owner("ray-details", Labelled).run(_install_details)


def _install_details() -> None:
    when_imported("ray._private.worker", lambda module: before_call(module, "_changeproctitle", _label_by_title))
    when_imported("ray.exceptions", _watch_task_errors)
    when_imported("ray.air._internal.util", _watch_trial_thread)
    when_imported("ray.train._internal.session", _watch_first_train)
    when_imported("ray.train.v2._internal.execution.context", _watch_reports)
    when_imported("ray.train.v2._internal.execution.collective_impl", _watch_train_collectives)
    when_imported("ray.tune.trainable.trainable", _watch_trials)
    if "DISTLAB_RAY_DASHBOARD" not in os.environ:
        when_imported("ray.train.v2._internal.state.util", _do_without_dashboard)


def _become_worker(_: object) -> None:
    global _is_worker
    _is_worker = True
    channel.emit(Identified(role="worker"))
    # Ray has just pointed both streams at files of its own.
    read_end, write_end = output_pipe()
    channel.send(Hello(is_probed=True), fds=[read_end])
    for fd in (1, 2):
        os.dup2(write_end, fd)
    os.close(read_end)
    os.close(write_end)
    for stream in (sys.stdout, sys.stderr):
        stream.write = _without_markers(stream.write)  # type: ignore[method-assign]
    # Train prints each line twice if it takes Ray's own streams for the job's redirection.
    vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)


def _without_markers(write: Callable[[str], int]) -> Callable[[str], int]:
    return lambda text: len(text) if isinstance(text, str) and text.startswith(_MARKERS) else write(text)


def _set_label(label: str, is_lasting: bool = False) -> None:
    global _label, _has_lasting_label
    if _is_worker and label != _label and (is_lasting or not _has_lasting_label):
        _label, _has_lasting_label = label, is_lasting
        channel.emit(Labelled(label=label))


def _label_by_title(title: str, next_title: str) -> None:
    """Between calls an actor's process is named after its class, and any other is idle."""
    name, resting = (each.removeprefix("ray::").removesuffix("()") for each in (title, next_title))
    _set_label(f"Ray task {name}" if resting == "IDLE" else f"Ray actor {resting}")


def _report(error: BaseException | None) -> None:
    # A copy from another process has no traceback, and the other two only carry an error that was reported.
    is_original = not {"RayTaskError", "StartTraceback"} & {kind.__name__ for kind in type(error).__mro__}
    if _is_worker and isinstance(error, Exception) and error.__traceback__ and is_original:
        exceptions.report(error, fatal=False)


def _watch_task_errors(module: Any) -> None:
    def on_error(_: object, function_name: str, traceback_str: str, cause: Exception, *__: Any, **___: Any) -> None:
        _report(cause)

    before_call(module.RayTaskError, "__init__", on_error)


def _watch_trial_thread(module: Any) -> None:
    before_call(module.RunnerThread, "_propagate_exception", lambda _, error: _report(error))


def _watch_trials(module: Any) -> None:
    before_call(module.Trainable, "train", lambda trial: _set_label(f"Tune trial {trial.trial_name}", is_lasting=True))


def _watch_train_worker(module: Any) -> None:
    """Train knows the local rank before torch does, and has ranks for frameworks that join no torch group."""

    def on_context(*args: Any, **kwargs: Any) -> None:
        place = next(each for each in (*args, *kwargs.values()) if hasattr(each, "world_rank"))
        _set_label("Ray Train worker", is_lasting=True)
        channel.emit(Joining(rank=place.world_rank, world=place.world_size, local_rank=place.local_rank))

    before_call(module.RayTrainWorker, "init_train_context", on_context)


def _watch_train_thread(module: Any) -> None:
    run, followed = module.ThreadRunner.run, _follower()
    module.ThreadRunner.run = lambda runner, target: run(runner, followed(target))


def _watch_first_train(module: Any) -> None:
    """Train's first version. Tune runs a function's trial in such a session too, but gives it no rank."""
    followed = _follower(reports_errors=False)

    def on_start(session: Any) -> None:
        if session.world_rank is not None:
            _set_label("Ray Train worker", is_lasting=True)
            session.training_thread._target = followed(session.training_thread._target)

    before_call(module._TrainSession, "start", on_start)
    _mark_wait(module._TrainSession, "_report_training_result", "ray.train.report")


def _follower(reports_errors: bool = True) -> Callable[[Callable[[], Any]], Callable[[], Any]]:
    """Train joins the group in one thread, and runs the training function in another."""
    import functools

    report = guarded(_report)
    follow = guarded(lambda: process_group._observer().follow_this_thread())
    note_return = guarded(lambda: process_group._observer().note_return())

    def followed(target: Callable[[], Any]) -> Callable[[], Any]:
        @functools.wraps(target)
        def watched() -> Any:
            follow()
            try:
                result = target()
            except Exception as error:
                if reports_errors:
                    report(error)
                raise
            note_return()
            return result

        return watched

    return followed


def _watch_reports(module: Any) -> None:
    _mark_wait(module.TrainContext, "_sync_checkpoint_dir_name_across_ranks", "ray.train.report")


def _watch_train_collectives(module: Any) -> None:
    for name in ("barrier", "broadcast_from_rank_zero"):
        _mark_wait(module, name, f"Ray Train's {name}")


def _mark_wait(holder: Any, name: str, call: str) -> None:
    """A function that returns only once every rank has called it."""
    import functools

    original = getattr(holder, name)

    @functools.wraps(original)
    def wait(*args: Any, **kwargs: Any) -> Any:
        if (observer := process_group.observer_if_started()) is None:
            return original(*args, **kwargs)
        with observer.waiting_in(call):
            return original(*args, **kwargs)

    setattr(holder, name, wait)


def _do_without_dashboard(module: Any) -> None:
    """Train asks the dashboard whether its controller lives. The head knows that too."""

    def is_actor_alive(actor_id: str, timeout: int) -> bool:
        from ray._private import state

        return bool(state.actors(actor_id).get("State", "DEAD") != "DEAD")

    module.is_actor_alive = is_actor_alive
