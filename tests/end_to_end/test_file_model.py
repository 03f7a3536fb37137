"""A file is known by what it is, a write is bytes that changed, and a lock guards only while it is held."""

import textwrap

import pytest
from support.jobs import Project

IN_TURN = """
def in_turn():
    for rank in range(WORLD):
        if rank == RANK:
            yield
        barrier()
"""
MAPPED = """
import mmap, threading
RANK or write("out/file", "\\0" * 64)
barrier()
fd = os.open("out/file", os.O_RDWR)
"""
ARRAY = MAPPED + "import numpy; array = numpy.memmap('out/file', 'i4', shape=(4, 4))\n"


def run(project, body, **options):
    project.write("out/old", "the caller's")
    return project.job(f"{IN_TURN}{textwrap.dedent(body)}\nbarrier()", **{"shared": ["out"], **options})


CONFLICTS = {
    "removed and made anew": """
        for _ in in_turn():
            RANK and os.remove("out/file")
            write("out/file", mode="x")""",
    "a link that each replaces": """
        for _ in in_turn():
            RANK and os.remove("out/file")
            os.symlink("old", "out/file")""",
    "through a hard link": """
        RANK or (write("out/file"), os.link("out/file", "out/alias"))
        barrier()
        RANK and write("out/alias")""",
    "rewritten in place": """
        RANK or write("out/file", "the first results")
        barrier()
        RANK and write("out/file", "later results", "r+")""",
    "emptied before it is locked": """
        import fcntl
        with open("out/file", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write("results")""",
    "written after the lock has ended": """
        import fcntl
        with open("out/guard", "w") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
        write("out/file")""",
    "cleaned up with no barrier": """
        barrier()
        write("out/file") if RANK else [time.sleep(0.01) for _ in iter(lambda: os.access("out/done", 0), True)]
        write("out/done", "") if RANK else os.remove("out/file")""",
    "removed by both, with its folder": """
        RANK or write("out/folder/file")
        barrier()
        while RANK and os.access("out/folder", 0):
            time.sleep(0.01)
        subprocess.run(["rm", "-f", "out/folder/file"]) if RANK else __import__("shutil").rmtree("out/folder")""",
    "the same mapped bytes": MAPPED + "mmap.mmap(fd, 0)[:2] = b'%d!' % RANK",
    "the same row of an array": ARRAY + "array[[0, 1 + RANK]] = 1 + RANK",
    "the same bytes by sendfile": MAPPED + "os.sendfile(fd, os.open('job.py', os.O_RDONLY), 0, 8)",
}
HARMLESS = {
    "read and rewritten in turn": """
        for _ in in_turn():
            write("out/old", open("out/old").read() + "more")""",
    "updated in place in turn": """
        for _ in in_turn():
            with open("out/old", "r+") as file:
                text = file.read()
                file.seek(0)
                file.write(text + "more")""",
    "cleaned up by the last rank": """
        write(f"out/part{RANK}")
        barrier()
        RANK and [os.remove(f"out/part{rank}") for rank in range(WORLD)]""",
    "a child under its parent's lock": """
        import filelock
        with filelock.FileLock("out/guard"):
            subprocess.run(["cp", "job.py", "out/file"], check=True)""",
    "a child under its parent's lock file": """
        import filelock
        with filelock.SoftFileLock("out/guard", poll_interval=0.01):
            subprocess.run(["cp", "job.py", "out/file"], check=True)""",
    "sqlite with a write-ahead log": """
        import sqlite3
        set_up = "pragma journal_mode=wal; create table t (x)"
        RANK or sqlite3.connect("out/db").executescript(set_up).connection.close()
        barrier()
        for _ in range(3):
            sqlite3.connect("out/db", timeout=60).executescript("insert into t values (1)").connection.close()""",
    "separate mapped bytes of one page": MAPPED + "mmap.mmap(fd, 0)[RANK] = 7",
    "columns of an array that rank 0 filled": ARRAY
    + "RANK or array.__setitem__(..., -1)\nbarrier()\narray[:, RANK] = 5",
}


@pytest.mark.parametrize("conflict", CONFLICTS)
def test_a_conflict_is_found(project, conflict):
    assert run(project, CONFLICTS[conflict]).only("write-conflict", [0, 1]).path.endswith("/file")


@pytest.mark.parametrize("pattern", HARMLESS)
def test_correct_code_is_left_alone(project, pattern):
    run(project, HARMLESS[pattern]).assert_clean()


UNSEEN_WRITES = {
    "a thread that was there before": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        file = open("out/old", "rb+", buffering=0)
        pool.submit(file.write, b"new" * IS_WRITER).result()
        file.close()""",
    "a view of a mapping": """
        import mmap
        memoryview(mmap.mmap(os.open("out/old", os.O_RDWR), 0))[:IS_WRITER] = b"n" * IS_WRITER""",
    "an append long after the opening": """
        file = open("out/old", "ab", buffering=0)
        [os.getppid() for _ in range(400)]
        IS_WRITER and file.write(b"more")""",
}


@pytest.mark.parametrize("way", UNSEEN_WRITES)
def test_opening_for_update_is_no_write_and_changing_bytes_is_one(project, way):
    def run_with(is_writer):
        body = f"IS_WRITER = {is_writer}\nRANK or write('out/new'){textwrap.dedent(UNSEEN_WRITES[way])}"
        return run(project, body, shared=[], rank_zero_only=["out"])

    assert run_with("RANK").only("non-zero-writer", [1]).path == "out/old"
    run_with("0").assert_clean()


def test_mapped_writes_that_cannot_be_told_apart_are_a_note(project):
    body = MAPPED + "view = memoryview(mmap.mmap(fd, 0))\nbarrier()\nview[RANK] = 7"
    assert [note.kind for note in run(project, body).assert_passed().result.notes] == ["unseen-writes"]


def test_a_reader_is_not_blamed_for_what_the_files_maker_may_have_written(project):
    body = """
        import numpy
        array = RANK or numpy.memmap("out/file", mode="w+", shape=8)
        barrier()
        array = numpy.memmap("out/file") if RANK else array
        barrier()
        RANK or array.fill(1)
    """
    assert "could not see which" in run(project, body, rank_zero_only=["out/file"]).unknown()


def test_a_pattern_covers_the_files_behind_a_link(project):
    project.write("real/.keep", "")
    (project.path / "out").symlink_to("real")
    project.job('RANK or write("out/a.pt")\nbarrier()', rank_zero_only=["out/*.pt"]).assert_clean()
    project.job('write("real/a.pt")\nbarrier()', rank_zero_only=["out/*.pt"]).only("non-zero-writer", [1])


@pytest.mark.parametrize("folder", ["/dev/shm", "/tmp"])
def test_outside_the_project_a_conflict_counts_if_the_file_is_read(project, folder):
    body = f'write("{folder}/cache")\nbarrier()\n'
    project.job(body, nodes=1, ranks_per_node=2).assert_clean()
    project.job(body + f'open("{folder}/cache").read()', nodes=1, ranks_per_node=2).only("write-conflict", [0, 1])


STALE = {
    "an import": 'RANK or write("out/settings.py", "RATE = 2")\nbarrier()\nimport out.settings',
    "after a removal": 'RANK or os.remove("out/settings.py")\nbarrier()\nRANK and open("out/settings.py")',
    "through a link": 'RANK or write("out/settings.py")\nbarrier()\nopen("alias/settings.py")',
}


@pytest.mark.parametrize("way", STALE)
def test_an_old_copy_is_stale_however_it_is_read(project, way):
    project.write("out/settings.py", "RATE = 1")
    (project.path / "alias").symlink_to("out")
    assert project.job(STALE[way]).only("missing-on-node", [1]).path == "out/settings.py"


def test_a_test_for_a_folder_reads_no_file(project):
    run(project, 'RANK or write("out/old")\nbarrier()\nos.path.isdir("out/old")', shared=[]).assert_clean()


def test_the_files_of_one_line_are_one_finding(project):
    (finding,) = run(project, '[open(f"out/{name}", "w").write("x") for name in "abc"]').result.findings
    assert "2 more" in finding.evidence[-1]


def test_hydras_own_files_are_a_note_and_so_are_folders_named_by_each_ranks_clock(shared_lab, tmp_path):
    project = Project(shared_lab, tmp_path, "namespaces")
    body = '[write(f"out/2026-03-01/10-15-0{SECOND}/.hydra/{name}.yaml") for name in ("config", "hydra")]'
    for second, kind in (("0", "library-habit"), ("RANK", "split-run-folder")):
        notes = run(project, f"SECOND = {second}\n{body}").assert_passed().result.notes
        assert [note.kind for note in notes] == [kind]
