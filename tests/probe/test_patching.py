"""A patched library behaves as it did, whatever the hook does."""

import signal
import threading
import types

import pytest
from distlab import after_call, before_call
from distlab.probe import channel
from distlab.probe.patching import Owner, guarded


@pytest.fixture
def losses(monkeypatch):
    sent = []
    monkeypatch.setattr(channel, "emit", sent.append)
    return sent


@pytest.mark.parametrize("patch", [before_call, after_call])
def test_each_kind_of_method_stays_that_kind(patch):
    class Base:
        built_in = len
        static = staticmethod(lambda value: value)
        of_class = classmethod(lambda cls, value: (cls.__name__, value))

        def plain(self, value):
            return value

    class Library(Base):
        pass

    class Users(Library):
        pass

    calls = []
    for name in ("built_in", "static", "of_class", "plain"):
        patch(Library, name, lambda *args: calls.append(args[-1]))
    own = Users()
    assert [own.built_in("a"), own.static("b"), own.of_class("c"), own.plain("d")] == [1, "b", ("Users", "c"), "d"]
    assert calls == list("abcd")


def test_a_class_is_not_replaced_by_a_function():
    with pytest.raises(TypeError, match="name its `__init__`"):
        before_call(types.SimpleNamespace(Model=dict), "Model", print)


def stop(*_):
    raise TimeoutError


def stop_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError


@pytest.mark.parametrize("handler", [stop, stop_once])
def test_what_the_jobs_signal_handler_raises_inside_a_hook_reaches_the_job(handler, losses):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            Owner("mine").run(signal.raise_signal, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert losses == []


def test_a_hook_is_its_own_probes_while_another_thread_runs_another(losses):
    inside, done = threading.Event(), threading.Event()
    other = threading.Thread(target=Owner("other").run, args=(lambda: (inside.set(), done.wait()),))

    def install():
        other.start()
        inside.wait()
        return guarded(lambda: 1 / 0)

    hook = Owner("mine").run(install)
    done.set()
    other.join()
    hook()
    assert [loss.probe for loss in losses] == ["mine"]
