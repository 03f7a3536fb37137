"""Findings about files: each bug planted, and correct code that looks much like it."""

import pytest
from support.jobs import Project


@pytest.fixture
def project(cold_and_warm):
    return cold_and_warm


WRITERS = {
    "open": 'open("out/model.pt", "w").write("x")',
    "append": 'print("x", file=open("out/model.pt", "a"), flush=True)',
    "shell with an empty environment": 'subprocess.run(["/bin/sh", "-c", "echo x > out/model.pt"], env={})',
    "rename from another folder": 'write("elsewhere/new"); os.replace("elsewhere/new", "out/model.pt")',
    "rename of its folder": 'write("staging/model.pt"); os.rename("staging", "out")',
    "copy by a program": 'subprocess.run(["cp", "job.py", "out/model.pt"])',
    "through a link": 'os.symlink("out/model.pt", "alias"); open("alias", "w").write("x")',
    "relative to a folder": 'os.open("model.pt", os.O_CREAT | os.O_WRONLY, dir_fd=os.open("out", os.O_RDONLY))',
    "a thread": 'import threading; t = threading.Thread(target=write, args=["out/model.pt"]); t.start(); t.join()',
    "a fork": 'os.wait() if os.fork() else (write("out/model.pt"), os._exit(0))',
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_non_zero_writer_is_found_however_it_writes(project, writer):
    run = project.job(
        f"""
        os.mkdir("out")
        if LOCAL_RANK == 0:
            {WRITERS[writer]}
        barrier()
        """,
        rank_zero_only=["out/*.pt"],
    )
    finding = run.only("non-zero-writer", [1])
    assert (finding.path, finding.nodes) == ("out/model.pt", ["node1"])
    assert "global rank" in finding.fix


def test_a_finding_gives_the_line_that_wrote(project):
    run = project.job('open("model.pt", "w").write("x")\nbarrier()', rank_zero_only=["*.pt"])
    assert run.only("non-zero-writer", [1]).source == project.line_of("model.pt")


def test_removing_a_dump_is_writing_it(project):
    project.write("out/old.pt", "old")
    run = project.job('os.remove("out/old.pt") if RANK else write("out/new.pt")\nbarrier()', rank_zero_only=["out"])
    assert "removed" in run.only("non-zero-writer", [1]).message


def test_rank_zero_alone_passes_and_the_pass_says_what_was_checked(project):
    run = project.job('RANK or write("out/model.pt")\nbarrier()', ranks_per_node=2, rank_zero_only=["out/*.pt"])
    assert "rank 0 alone wrote out/*.pt" in run.assert_clean().result.check("rank_zero_only").summary


def test_a_dump_that_rank_zero_never_writes_is_missing_though_an_old_one_is_there(project):
    project.write("out/model.pt", "from an earlier run")
    assert project.job("barrier()", rank_zero_only=["out/*.pt"]).only("dump-missing", [0]).path == "out/*.pt"


def test_only_the_named_jobs_rank_zero_may_write(project):
    project.write("job.py", "open('summary.txt', 'w').write('x')")
    job = {"launcher": "env", "command": "python job.py", "nodes": ["node0"]}
    jobs = {"train": job, "evaluate": {**job, "after": "train"}}
    run = project.run({"jobs": jobs, "checks": {"rank_zero_only": [{"path": "summary.txt", "job": "train"}]}})
    assert run.only("non-zero-writer", [0]).job == "evaluate"


CONFLICTS = {
    "overwrite": 'write("out/file")',
    "rename onto": 'write(f"out/tmp{RANK}"); os.replace(f"out/tmp{RANK}", "out/file")',
    "one range": 'os.pwrite(os.open("out/file", os.O_WRONLY), b"xx", RANK)',
    "remove": 'subprocess.run(["rm", "-f", "out/file"])',
    "locks of their own": """
        import fcntl
        lock = open(f"/tmp/lock{RANK}", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        write("out/file")""",
}


@pytest.mark.parametrize("conflict", CONFLICTS)
def test_two_ranks_on_one_disk_conflict(project, conflict):
    project.write("out/file", "the caller's")
    run = project.job(f"\n        {CONFLICTS[conflict].strip()}\n        barrier()", shared=["out"])
    assert run.only("write-conflict", [0, 1]).path == "out/file"


def test_one_path_on_two_private_disks_is_a_note_that_names_the_test(project):
    run = project.job('write("out/file")\nbarrier()').assert_passed()
    assert ["--condition shared-disk" in note.message for note in run.result.notes] == [True]
    project.job('write("out/file")\nbarrier()', condition=["shared-disk"]).only("write-conflict", [0, 1])


HARMLESS = {
    "every rank makes the folder": 'os.makedirs("out/logs/deep", exist_ok=True)',
    "one log is appended to": 'write("out/log.txt", "a line\\n", "a")',
    "logging": 'import logging; logging.basicConfig(filename="out/log.txt"); logging.error("a line")',
    "shards": 'write(f"out/shard{RANK}.pt")',
    "shards that rank 0 prunes": """
        write(f"out/old/shard{RANK}.pt")
        barrier()
        RANK or __import__("shutil").rmtree("out/old")""",
    "__pycache__": "import out.module",
    "an empty marker": 'open("out/done", "w").close()',
    "a file lock": """
        import filelock
        with filelock.FileLock("out/cache.lock"):
            write("out/cache")""",
    "a soft lock": """
        import filelock
        with filelock.SoftFileLock("out/cache.lock"):
            write("out/cache")""",
    "separate ranges": 'os.pwrite(os.open("out/module.py", os.O_WRONLY), b"#", RANK)',
    "sqlite": """
        import sqlite3
        with sqlite3.connect("out/runs.db", timeout=60) as database:
            database.execute("create table if not exists runs (rank)")
            database.execute("insert into runs values (?)", [RANK])""",
    "temporary files": 'import tempfile; tempfile.NamedTemporaryFile(dir="out").write(b"x"); write("/tmp/same")',
    "a file that is opened for update and only read": 'open("out/module.py", "r+").read()',
}


@pytest.mark.parametrize("pattern", HARMLESS)
def test_correct_code_raises_no_finding(project, pattern):
    project.write("out/module.py", "#### a module")
    project.job(
        f"\n        {HARMLESS[pattern].strip()}\n        barrier()", ranks_per_node=2, shared=["out"]
    ).assert_clean()


READERS = {
    "open": 'open("out/model.pt").read()',
    "a program": 'subprocess.run(["cat", "out/model.pt"], check=True)',
    "an empty listing": 'import glob; sorted(glob.glob("out/*.pt"))[-1]',
    "an assertion": 'assert os.path.exists("out/model.pt")',
}


@pytest.mark.parametrize("reader", READERS)
def test_a_file_on_another_nodes_disk_is_missing_until_it_is_shared(project, reader):
    body = f"""
        os.makedirs("out", exist_ok=True)
        RANK or write("out/model.pt")
        barrier()
        {READERS[reader]}
    """
    finding = project.job(body).only("missing-on-node", [1])
    assert finding.path == "out/model.pt" and "--shared out" in finding.fix
    project.job(body, shared=["out"]).assert_clean()


def test_reading_the_callers_old_copy_is_found_though_the_job_succeeds(project):
    project.write("out/vocabulary.txt", "old")
    body = 'RANK or write("out/vocabulary.txt", "new")\nbarrier()\nopen("out/vocabulary.txt").read()'
    assert project.job(body).only("missing-on-node", [1]).source == project.line_of(".read()")
    project.job(body, shared=["out"]).assert_clean()


def test_a_file_that_no_node_has_is_a_plain_failure(project):
    project.job('barrier()\nRANK and open("typo.txt")').only("rank-failed", [1])


def test_accept_turns_a_finding_into_a_note_and_expect_turns_it_into_a_pass(project):
    body = 'write(".hydra/config.yaml")\nbarrier()'
    run = project.job(body, nodes=1, ranks_per_node=2, accept=["write-conflict:.hydra/**", "port-leak"])
    assert sorted(note.kind for note in run.assert_passed().result.notes) == ["unused-accept", "write-conflict"]
    assert project.job(body, nodes=1, ranks_per_node=2, set={"expect": ["write-conflict"]}).verdict == "pass"
    assert project.job(body, nodes=1, ranks_per_node=2, set={"expect": ["hang"]}).verdict == "fail"
    assert project.job("barrier()", set={"expect": ["write-conflict"]}).verdict == "fail"


def test_a_stale_read_is_found_among_any_number_of_other_reads(shared_lab, tmp_path):
    project = Project(shared_lab, tmp_path, "namespaces")
    project.write("vocab.json", "old")
    body = """
        RANK or write("vocab.json", "new")
        barrier()
        open("vocab.json").close()
        for number in range(25_000 * RANK):
            os.path.exists(f"data/{number}")
    """
    assert project.job(body).only("missing-on-node", [1]).path == "vocab.json"


@pytest.mark.parametrize("last_place", ["RANK * 2000", "2000"])
def test_hundreds_of_writes_into_one_file_are_each_compared(project, last_place):
    body = f"""
        fd = os.open("out/data.bin", os.O_RDWR | os.O_CREAT)
        for place in [*range(RANK * 2000 + 2, RANK * 2000 + 1000, 2), {last_place}]:
            os.pwrite(fd, b"x", place)
        os.close(fd)
        barrier()
    """
    run = project.job(body, shared=["out"])
    run.only("write-conflict") if last_place == "2000" else run.assert_passed()


def test_a_glob_that_comes_up_empty_names_the_file_that_it_wanted(project):
    body = """
        import glob
        if RANK == 0:
            write("out/sample.png"), write("out/model-1.pt")
        barrier()
        glob.glob("out/model-*.pt")
        barrier()
    """
    (note,) = project.job(body).assert_passed().result.notes
    assert (note.kind, note.path) == ("missing-on-node", "out/model-1.pt")
