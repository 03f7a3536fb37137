from types import SimpleNamespace

from distlab.agent.watch import reads
from distlab.protocol.events import EvidenceLost, FileRead
from distlab.protocol.probe_channel import Looked


def emitted(folder, count):
    events = []
    held = reads.HeldReads(SimpleNamespace(emit=events.append), "node0", str(folder))
    for number in range(count):
        seen = {"how": "open", "size": 1, "modified_ns": 0, "pattern": None, "stack": []}
        held.add("node0:1", Looked(time=number, path=f"/data/{number % 25_000}", **seen))
    held.emit({"/data/1"})
    held.clear()
    return events


def test_each_process_has_its_last_read_of_a_path_kept(tmp_path):
    assert [(read.path, read.time) for read in emitted(tmp_path, 45_000)] == [("/data/1", 25_001)]
    assert list(tmp_path.iterdir()) == []


def test_reads_that_cannot_be_kept_are_recorded_as_lost(tmp_path, monkeypatch):
    (loss,) = emitted(tmp_path / "absent", 25_000)
    assert isinstance(loss, EvidenceLost) and loss.evidence == ["file-read"]
    monkeypatch.setattr(reads, "_BYTES_ON_DISK", 1)
    assert [type(event) for event in emitted(tmp_path, 25_000)] == [EvidenceLost, FileRead]
