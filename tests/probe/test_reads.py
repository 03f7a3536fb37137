import os
from types import SimpleNamespace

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
