import os
import signal
from types import SimpleNamespace

import pytest
from distlab.probe import reads


def test_a_file_that_appears_just_after_a_test_for_it_was_missed(tmp_path, monkeypatch):
    sent = []
    monkeypatch.setattr(reads.channel, "send", lambda look: sent.append(look.size is not None))

    def isfile_before_a_peer_writes(path):
        answer = os.path.isfile(path)
        path.touch()
        return answer

    paths = SimpleNamespace(isfile=isfile_before_a_peer_writes, __name__="paths")
    reads._report_tests(paths, "isfile")
    assert not paths.isfile(tmp_path / "state.txt") and not paths.isfile(tmp_path)
    assert sent == [False, True]


def test_what_a_signal_handler_raises_while_a_look_is_reported_reaches_the_job(tmp_path, monkeypatch):
    def ring(number, frame):
        raise TimeoutError

    monkeypatch.setattr(reads.channel, "send", lambda look: signal.raise_signal(signal.SIGUSR1))
    paths = SimpleNamespace(isfile=os.path.isfile, __name__="paths")
    reads._report_tests(paths, "isfile")
    before = signal.signal(signal.SIGUSR1, ring)
    try:
        with pytest.raises(TimeoutError):
            paths.isfile(tmp_path)
    finally:
        signal.signal(signal.SIGUSR1, before)
