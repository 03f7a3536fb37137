"""What the checks make of a job on NFS."""

import os
import random
import signal
from pathlib import Path

import pytest
from distlab.protocol.events import StaleAnswer
from support.labs import LabProcess, kill_at

pytestmark = pytest.mark.needs("fuse")
NFS = {"condition": ["nfs"], "shared": ["out"]}
BRIEF = {"condition": ["nfs: {missing_seconds: 2, attribute_seconds: 1}"], "shared": ["out"]}
LOOKS_AGAIN = """
    os.path.exists("out/model.pt")  # first
    barrier()
    if RANK == 0:
        open("out/model.pt", "w").close()  # saves
    barrier()
    tell(found=os.path.exists("out/model.pt"))  # again
"""


def around_a_change(before, change, after):
    """Rank 1 does `before` and `after`, and rank 0 the change between them. out/old is there from the start."""
    steps = ((0, "write('out/old', 'one')"), (1, before), (0, change), (1, f"{after}  # after"))
    return "import pathlib, shutil\n" + "".join(f"if RANK == {rank}:\n    {step}\nbarrier()\n" for rank, step in steps)


def test_a_second_look_after_a_barrier_is_stale(project_on_each_runtime):
    project = project_on_each_runtime
    run = project.job(LOOKS_AGAIN, **NFS)
    finding = run.only("stale-view", [1])
    assert (run.facts(0), run.facts(1)) == ({"found": True}, {"found": False})
    assert (finding.path, finding.source) == ("out/model.pt", project.line_of("# again"))
    assert "does not exist" in finding.message and "rank 0 (node0" in finding.message
    assert (
        "node1 had cached that answer at" in finding.evidence[0] and project.line_of("# saves") in finding.evidence[1]
    )
    (answer,) = [each for each in run.events(StaleAnswer) if each.stack[-1][2] == "exists"]
    assert 0 < answer.cached_for < answer.time


@pytest.mark.sweep
@pytest.mark.parametrize("prelude", ["", "torch"])
def test_it_is_found_in_twenty_runs_of_twenty(project_on_each_runtime, prelude):
    project = project_on_each_runtime
    for _ in range(20):
        if prelude:
            body = "dist.init_process_group('gloo'); barrier = dist.barrier" + LOOKS_AGAIN.replace("\n    ", "\n")
            project.torch_job(body.replace("out/", ""), condition=["nfs"], ranks_per_node=2).only("stale-view", [2, 3])
        else:
            project.job(LOOKS_AGAIN, **NFS).only("stale-view", [1])


def test_the_project_is_shared_if_nothing_else_is(project):
    project.job(LOOKS_AGAIN.replace("out/", ""), condition=["nfs"]).only("stale-view", [1])
    assert project.job(LOOKS_AGAIN, shared=["out"]).assert_clean().facts(1) == {"found": True}


MISS, SEE = "os.path.exists('out/new')", "os.stat('out/old')"
STALE = {
    "folder": (MISS, "write('out/new/a')", "os.path.isfile('out/new/a')", "out/new does not exist"),
    "pathlib": (MISS, "write('out/new')", "pathlib.Path('out/new').exists()", "does not exist"),
    "caught": (
        MISS,
        "write('out/new')",
        "with __import__('contextlib').suppress(OSError): open('out/new')",
        "not exist",
    ),
    "shell": (MISS, "write('out/new')", "subprocess.run('test -f out/new', shell=True)", "does not exist"),
    "then imports": (
        f"{MISS}; sys.path.insert(0, 'out')",
        "write('out/new')",
        f"{MISS}; import colorsys",
        "does not exist",
    ),
    "removed": (SEE, "os.remove('out/old')", "os.path.exists('out/old')", "still exists"),
    "size": (SEE, "write('out/old', 'longer')", "os.path.getsize('out/old')", "an old size"),
    "time": (SEE, "time.sleep(0.02); write('out/old', 'two')", "os.path.getmtime('out/old')", "an old time"),
    "rotated": (SEE, "os.rename('out/old', 'out/older'); write('out/old')", "open('out/old').read()", "got the old"),
    "link": (
        "os.symlink('old', 'out/new'); os.readlink('out/new')",
        "os.listdir('out'); os.symlink('other', 'out/tmp'); os.replace('out/tmp', 'out/new')",
        "os.readlink('out/new')",
        "got the old out/new",
    ),
    "through a link": (
        "os.symlink('old', 'out/latest'); open('out/latest').close()",
        "write('out/new', 'two'); os.symlink('new', 'out/tmp'); os.replace('out/tmp', 'out/latest')",
        "assert open('out/latest').read() == 'one'",
        "got the old out/latest",
    ),
    "unclosed": (
        "pass",
        "file = open('out/new', 'w'); print(1, file=file, flush=True)",
        "open('out/new')",
        "latest writes",
    ),
}


@pytest.mark.parametrize("name", STALE)
def test_each_kind_of_stale_answer(project, name):
    *steps, words = STALE[name]
    condition = "nfs: {attribute_seconds: 60, missing_seconds: 60}"
    run = project.job(around_a_change(*steps), shared=["out"], condition=[condition])
    (finding,) = [each for each in run.result.findings if each.kind == "stale-view"]
    assert words in finding.message and finding.ranks == [1], repr(run)
    assert finding.source == (None if name == "shell" else project.line_of("# after"))


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        (MISS, "write('out/new')", "open('out/new')"),
        ("file = open('out/old')", "write('out/tmp'); os.replace('out/tmp', 'out/old')", "file.read()"),
        (
            "file = open('out/old')",
            "own = open('out/old'); os.remove('out/old'); own.close()\n    while os.listdir('out'): time.sleep(0.01)",
            "file.read()",
        ),
    ],
    ids=["missing", "handle", "handle of a hidden file"],
)
def test_a_failure_is_put_down_to_the_stale_answer(project, before, change, after):
    run = project.job(around_a_change(before, change, after), **NFS)
    assert run.result.findings[0].kind == "stale-view" and run.result.findings[0].source == project.line_of("# after")


def test_so_is_an_error_that_names_the_file_from_elsewhere_and_later(project):
    project.write("site-packages/loader.py", "import os\ndef has(path): return os.path.exists(path)")
    look = "import sys; sys.path.append('site-packages'); import loader; found = loader.has('out/new/a')"
    fail = "assert not found; time.sleep(1.1); raise FileNotFoundError('No checkpoint: out/new/a')"
    run = project.job(around_a_change(MISS, "write('out/new/a')", f"{look}; {fail}"), **NFS)
    assert [each.kind for each in run.result.findings] == ["stale-view", "rank-failed"]


LOADER = """
import os, sys
def has(path): return os.path.exists(path)
def load(path):
    if not has(path):
        raise FileNotFoundError(f"No checkpoint at {path}.")
def wrap(call):
    try:
        call()
    except OSError as error:
        raise RuntimeError("cannot load") from error
def report(call):
    try:
        call()
    except Exception:
        import traceback; traceback.print_exc()
        sys.exit(1)
"""
USES_LOADER = "sys.path.append('site-packages'); import loader; "


@pytest.mark.parametrize(
    "ending",
    [
        "loader.report(lambda: loader.load('out/new/a'))",
        "loader.wrap(lambda: loader.load('out/new/a'))",
        "loader.has('out/new/a') or sys.exit('nothing to load')",
    ],
    ids=["caught, then an exit", "raised from", "an exit alone"],
)
def test_so_is_a_failure_that_the_error_does_not_end_itself(project, ending):
    project.write("site-packages/loader.py", LOADER)
    run = project.job(around_a_change(MISS, "write('out/new/a')", USES_LOADER + ending), **NFS)
    assert [each.kind for each in run.result.findings] == ["stale-view", "rank-failed"], repr(run)
    assert "stale-view" not in [each.kind for each in run.result.notes]


def test_a_failure_of_something_else_is_not(project):
    project.write("site-packages/loader.py", LOADER)
    ending = "loader.has('out/new/a'); time.sleep(1.1); loader.report(lambda: loader.load('out/never'))"
    run = project.job(around_a_change(MISS, "write('out/new/a')", USES_LOADER + ending), **NFS)
    run.only("rank-failed", [1])
    (note,) = [each for each in run.result.notes if each.kind == "stale-view"]
    assert "failed later" in note.message and "went on" not in note.message


def test_a_rank_that_puts_all_signal_handlers_back_still_gives_its_line(project):
    """As Lightning does after `fit`."""
    restore = """
    import signal
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        if (handler := signal.getsignal(number)) is not None:
            signal.signal(number, handler)"""
    assert project.job(restore + LOOKS_AGAIN, **NFS).only("stale-view", [1]).source == project.line_of("# again")


def test_a_folder_that_an_open_file_keeps_gets_a_hint(project):
    body = "import shutil; write(f'out/{RANK}/log'); log = open(f'out/{RANK}/log'); shutil.rmtree(f'out/{RANK}')"
    assert "stays as .nfs" in " ".join(project.job(body, **NFS).only("rank-failed").evidence)


def test_a_wait_that_gives_up_is_put_down_to_it_too(project):
    body = """
        os.path.exists("out/done"), barrier()
        if RANK == 0:
            time.sleep(0.5), write("out/done")
        for _ in range(50):
            if os.path.exists("out/done"):
                break
            time.sleep(0.05)
        else:
            raise TimeoutError
    """
    assert project.job(body, **NFS).result.findings[0].kind == "stale-view"


HARMLESS = {
    "never looked before": ("pass", "write('out/new')", "open('out/new').read()"),
    "lists first": (MISS, "write('out/new')", "os.listdir('out'); open('out/new')"),
    "lists after a miss": (MISS, "write('out/new')", f"assert {MISS} or os.listdir('out') and {MISS}"),
    "asks again after an import": (
        f"{MISS}; sys.path.insert(0, 'out')",
        "write('out/new')",
        f"{MISS}; import colorsys; assert {MISS}",
    ),
    "only lists after a miss": (MISS, "write('out/new')", f"assert {MISS} or 'new' in os.listdir('out')"),
    "makes the folder too": (MISS, "os.mkdir('out/new')", "os.makedirs('out/new/a', exist_ok=True)"),
    "by pathlib": (MISS, "os.mkdir('out/new')", "pathlib.Path('out/new/a').mkdir(parents=True, exist_ok=True)"),
    "tests before it makes": (MISS, "os.mkdir('out/new')", f"{MISS} or os.makedirs('out/new', exist_ok=True)"),
    "resolves a path": (MISS, "write('out/new')", "pathlib.Path('out/new').resolve()"),
    "appends in turn": (MISS, "write('out/new', mode='a')", "write('out/new', mode='a')"),
    "asks only if it exists": (SEE, "write('out/old', 'longer')", "assert os.path.isfile('out/old')"),
    "opens what was rewritten": (SEE, "write('out/old', 'longer')", "assert open('out/old').read() == 'longer'"),
    "opens what was replaced": (
        SEE,
        "write('out/tmp'); os.replace('out/tmp', 'out/old')",
        "assert os.path.exists('out/old') and open('out/old').read() == 'data'",
    ),
    "copies what was rewritten": (SEE, "write('out/old', 'longer')", "shutil.copy('out/old', '/tmp/copy')"),
    "reads what was synced": (
        "pass",
        "file = open('out/new', 'wb', 0); file.write(b'1'); os.fsync(file.fileno())",
        "assert open('out/new').read() == '1'",
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_right_on_nfs_passes(project, name):
    project.job(around_a_change(*HARMLESS[name]), **NFS).assert_clean()


def test_a_listing_by_a_file_named_like_importlib_is_the_jobs_own(project):
    project.write("importlib_tools.py", "import os\ndef names(): return os.listdir('out')")
    look = f"import importlib_tools; assert {MISS} or 'new' in importlib_tools.names()"
    project.job(around_a_change(MISS, "write('out/new')", look), **NFS).assert_clean()


def test_a_rank_that_waits_for_the_file_only_gets_a_note(project):
    run = project.job(around_a_change(MISS, "write('out/new')", f"while not {MISS}: time.sleep(0.01)"), **BRIEF)
    assert [note.kind for note in run.assert_passed().result.notes] in (["stale-view"], [])
    assert run.events(StaleAnswer) or run.result.seconds > 2


def test_a_miss_that_only_some_orders_of_writes_keep_is_a_note(project):
    body = around_a_change(f"{MISS}; write('out/part1')", "write('out/part0'); write('out/new')", "open('out/new')")
    (note,) = project.job(body, **NFS).assert_passed().result.notes
    assert "only by luck" in note.message and note.path == "out/new"
    project.job(around_a_change(f"{MISS}; write('out/part1')", "write('out/new')", MISS), **NFS).only("stale-view")


def test_a_write_to_an_older_file_makes_no_race_of_a_miss(project):
    body = around_a_change(f"{MISS}; write('out/part1')", "write('out/old', 'more', 'a'); write('out/new')", MISS)
    project.job(body, **NFS).only("stale-view")


def test_ranks_that_follow_a_broadcast_may_look(project):
    body = "dist.init_process_group('gloo'); barrier = dist.barrier" + LOOKS_AGAIN.replace("\n    ", "\n")
    run = project.torch_job(body + "dist.broadcast_object_list([True])", **NFS)
    assert run.assert_passed().facts(1) == {"found": False}


APPENDS = """
    import fcntl
    with open("out/log.txt", "ab", 0) as log:
        barrier()
        for _ in range(5):
            {lock}
            log.write(b"line\\n")  # appends
            {unlock}
        barrier()
"""


def test_appends_from_two_nodes_are_lost_unless_under_a_lock(project):
    run = project.job(APPENDS.format(lock="", unlock=""), **NFS)
    finding = run.only("write-conflict", [0, 1])
    assert "25 bytes were written over" in finding.message and "NFS cannot append" in finding.evidence[0]
    assert (run.folder.files / "shared/out/log.txt").read_text() == "line\n" * 5
    run = project.job(
        APPENDS.format(lock="fcntl.flock(log, fcntl.LOCK_EX)", unlock="fcntl.flock(log, fcntl.LOCK_UN)"), **NFS
    )
    assert (run.assert_clean().folder.files / "shared/out/log.txt").read_text() == "line\n" * 10
    project.job(APPENDS.format(lock="", unlock=""), nodes=1, ranks_per_node=2, **NFS).assert_clean()


def test_appends_are_lost_also_by_threads_that_have_ended(project):
    body = """
        import threading
        with open("out/log.txt", "ab", 0) as log:
            barrier()
            writer = threading.Thread(target=log.write, args=[b"line\\n"])
            writer.start(), writer.join()
            barrier()
    """
    assert "5 bytes were written over" in project.job(body, **NFS).only("write-conflict", [0, 1]).message


COUNTS_UNDER_A_LOCK = """
    from filelock import FileLock
    barrier()
    with FileLock("out/count.lock", timeout={patience}):  # locks
        os.listdir("out")
        count = int(open("out/count").read() or 0) if os.path.exists("out/count") else 0
        time.sleep(1)
        write("out/count", str(count + 1))
    barrier()
"""


@pytest.mark.parametrize("locks", ["shared", "local", "none"])
def test_a_lock_guards_only_if_the_nodes_share_it(project, locks):
    body = COUNTS_UNDER_A_LOCK.format(patience=1 if locks == "none" else 60)
    run = project.job(body, shared=["out"], condition=[f"nfs: {{locks: {locks}}}"])
    if locks == "shared":
        assert (run.assert_clean().folder.files / "shared/out/count").read_text() == "2"
    elif locks == "local":
        (finding,) = [each for each in run.result.findings if "got the lock on out/count.lock" in each.message]
        assert (finding.kind, finding.ranks, finding.source) == ("write-conflict", [0, 1], project.line_of("# locks"))
    else:
        assert run.kinds == ["rank-failed"]


def test_a_restarted_rank_finds_the_checkpoint_that_it_had_missed(project):
    body = """
        tell(found=os.path.exists("out/model.pt"))
        if not os.path.exists("out/model.pt"):
            barrier()
            if RANK == 0:
                write("out/model.pt"), print("saved")
            time.sleep(60)
        barrier()
    """
    fault = "faults=[{preempt: {signal: KILL}, when: {output: saved}}]"
    assert project.job(body, set=[fault], timeout=30, **NFS).assert_passed().facts(1) == {"found": True}


def test_so_does_one_that_had_finished_before_the_job_was_preempted(project):
    body = """
        tell(found=(found := os.path.exists("out/model.pt")))
        barrier()
        if RANK == 0 and not found:
            write("out/model.pt")
            from peers import _links
            assert not _links[0].recv(1)
            time.sleep(0.3), print("alone"), time.sleep(60)
    """
    fault = "faults=[{preempt: {signal: KILL}, when: {output: alone}}]"
    assert project.job(body, set=[fault], timeout=30, **NFS).assert_passed().facts(1) == {"found": True}


def test_what_was_closed_or_synced_outlasts_its_rank(project_on_each_runtime):
    body = """
        import mmap, random, signal
        data = random.Random(RANK).randbytes(40 << 20)
        with open(f"out/closed{RANK}", "wb") as file:
            file.write(data)
        synced = open(f"out/synced{RANK}", "wb", 0)
        for at in random.Random(0).sample(range(0, 1 << 20, 512), 2048):
            os.pwrite(synced.fileno(), data[at : at + 512], at)
        os.fsync(synced.fileno())
        with open(f"out/mapped{RANK}", "w+b") as file:
            file.truncate(1 << 20)
            mapping = mmap.mmap(file.fileno(), 0)
        mapping[:] = data[: 1 << 20]
        mapping.flush()
        barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    files = project_on_each_runtime.job(body, **NFS).folder.files / "shared/out"
    for rank in (0, 1):
        data = random.Random(rank).randbytes(40 << 20)
        assert (files / f"closed{rank}").read_bytes() == data
        assert (files / f"synced{rank}").read_bytes() == (files / f"mapped{rank}").read_bytes() == data[: 1 << 20]


def test_the_callers_files_and_inner_mounts_are_there(project_on_each_runtime):
    project = project_on_each_runtime
    for name in ("data/a", "data/b", "gone", *(f"many/{number}" for number in range(2500))):
        project.write(name, name)
    project.write("tool.sh", "#!/bin/sh\necho ran").chmod(0o755)
    body = """
        write("scratch/own", NODE)
        assert all(open(f"many/{name}").read() == f"many/{name}" for _ in "12" for name in os.listdir("many"))
        barrier()
        if RANK == 0:
            os.rename("data", "moved"), os.remove("gone"), write("many/0", "more", "a")
        barrier()
        names = sorted(set(os.listdir()) & {"data", "moved", "gone"})
        tell(own=open("scratch/own").read(), names=names, read=open("moved/a").read() + open("many/0").read())
        tell(ran=subprocess.check_output("./tool.sh", text=True))
    """
    run = project.job(body, condition=["nfs"], private=["scratch"]).assert_passed()
    assert run.facts(1) == {"own": "node1", "names": ["moved"], "read": "data/amany/0more", "ran": "ran\n"}
    assert (project.path / "gone").exists()


def test_a_view_that_dies_makes_the_run_unknown(tmp_path):
    body = "barrier(); print('running')\nwhile True: os.listdir('out'), time.sleep(0.05)"
    with LabProcess(tmp_path, "namespaces", body, "--condition", "nfs", "--shared", "out") as lab:
        lab.wait_for_line("running")
        views = [pid for pid in lab.processes() if "/dev/fuse" in map(os.readlink, Path(f"/proc/{pid}/fd").iterdir())]
        os.kill(views[0], signal.SIGKILL)
        assert lab.process.wait() == 3 and "as on NFS died" in lab.output and len(views) == 2


@pytest.mark.parametrize("runtime", ["docker", "namespaces"])
def test_a_killed_lab_leaves_no_mount(tmp_path, runtime):
    before = Path("/proc/mounts").read_text().count("fuse.distlab")
    kill_at(tmp_path, runtime, lambda lab: lab.wait_for_line("running"), "--condition", "nfs")
    assert Path("/proc/mounts").read_text().count("fuse.distlab") == before


def test_a_layout_by_its_last_byte_is_no_write(project):
    """As numpy's `open_memmap` makes one."""
    body = """
        if RANK == 0:
            write("out/parts", "head")
            with open("out/parts", "r+b") as file:
                file.seek(8191), file.write(b"\\0")
        barrier()
        if RANK == 1:
            with open("out/parts", "r+b") as file:
                file.seek(4096), file.write(b"x" * 4096)
    """
    project.job(body, shared=["out"]).assert_clean()
