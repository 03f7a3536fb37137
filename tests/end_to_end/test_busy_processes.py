"""A process that makes many files or batches seldom stops for the tracer, and its evidence is the same as if it did."""

import textwrap

import pytest
from distlab.probe.own_opens import OPENS_BEFORE_ASKING
from distlab.protocol.events import FileChanged, Linked

# Each stop for the tracer is a switch that the kernel counts.
STOPS = """
def stops():
    with open("/proc/thread-self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("voluntary_ctxt_switches"))
"""
# `open` is replaced once the agent has agreed.
GET_BUSY = f"""
def get_busy():
    import io
    for number in range({OPENS_BEFORE_ASKING + 1000}):
        write(f"/tmp/{{os.getpid()}}/{{number}}")
        if open is not io.open:
            return
        time.sleep(0.01 * (number >= {OPENS_BEFORE_ASKING}))
    sys.exit("the agent never agreed")
"""
EVERY_WAY = """
import fcntl, gzip, pathlib, threading, traceback

def write_in_every_way(top):
    os.makedirs(f"{top}/real")
    os.symlink("real", f"{top}/alias")
    os.symlink("target", f"{top}/link")
    for _ in range(2):
        write(f"{top}/twice", "12345")
        write(f"{top}/alias/inside")
        write(f"{top}/link")
    write(f"{top}/exclusive", mode="x")
    open(os.fsencode(f"{top}/bytes\\udcff"), mode="wb").close()
    pathlib.Path(top, "path").absolute().write_text("data")
    gzip.open(f"{top}/zipped", "wb").close()
    open(f"{top}/own opener", "w", opener=os.open).close()
    open(os.devnull, "w").close()
    write(f"{top}/draft")
    os.replace(f"{top}/draft", f"{top}/final")
    (thread := threading.Thread(target=write, args=[f"{top}/of a thread"])).start()
    thread.join()
    for lock in (fcntl.flock, lambda file, how: fcntl.lockf(file, how, 1)):
        with open(f"{top}/lock", "w") as file:
            lock(file, fcntl.LOCK_EX)
            write(f"{top}/guarded")
            write(f"{top}/guarded too")
        write(f"{top}/unguarded")
        write(f"{top}/unguarded too")
        if os.fork() == 0:
            write(f"{top}/of a child")
            os._exit(0)
        os.wait()

def fail_in_every_way():
    errors = []
    for name, mode in (("absent/file", "w"), ("job.py", "x"), ("/tmp", "w"), ("job.py/", "w"), ("absent", "r")):
        try:
            open(name, mode)
        except OSError as error:
            errors.append([repr(error.__context__), traceback.format_exc()])
    return errors
"""


def run(project, body, **options):
    return project.job(STOPS + GET_BUSY + textwrap.dedent(body), **options)


def test_a_busy_process_leaves_the_events_and_gets_the_errors_that_any_other_does(project_on_each_runtime):
    # A process that has locked part of a file never gets busy, so each has its own.
    body = """
for top in ("calm", "busy"):
    if os.fork() == 0:
        top == "busy" and get_busy()
        tell(**{top: [fail_in_every_way(), write_in_every_way(top), os.stat(f"{top}/twice").st_mode]})
        sys.exit()
    assert os.wait()[1] == 0
"""
    done = run(project_on_each_runtime, EVERY_WAY + body, nodes=1).assert_passed()

    def story(top):
        told = [
            each.fields() | {"time": 0, "process": 0, "thread": bool(getattr(each, "thread", 0))}
            for kind in (FileChanged, Linked)
            for each in done.events(kind)
            if f"/{top}/" in repr(each)
        ]
        return [repr(each).replace(f"/{top}/", "/") for each in told]

    assert len(story("calm")) > 30 and story("busy") == story("calm")
    assert done.facts(0)["busy"] == done.facts(0)["calm"]


@pytest.mark.parametrize(
    "way", ['open(f"out/{number}", "w").close()', 'pathlib.Path(f"out/{number}").write_text("data")']
)
def test_a_busy_process_seldom_stops_and_loses_no_file_when_it_is_killed(project, way):
    body = f"""
        import pathlib
        os.mkdir("out")
        get_busy()
        before = stops()
        for number in range(2000):
            {way}
        tell(stops=stops() - before)
        sys.stdout.flush()
        os.kill(os.getpid(), 9)
        """
    done = run(project, body, nodes=1)
    assert done.facts(0)["stops"] < 1000
    paths = [each.path for each in done.events(FileChanged) if "/out/" in each.path]
    assert paths == [f"{project.path}/out/{number}" for number in range(2000)]


def test_an_open_that_a_signal_handler_cuts_short_is_not_lost(project):
    body = """
        import signal

        def give_up(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, give_up)
        os.mkdir("out")
        get_busy()
        for number in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, (1 + number % 100) / 1e6)
                open(f"out/{number}", "w").close()
                for _ in range(10_000):
                    time.sleep(0.001)
                sys.exit("the handler's exception was swallowed")
            except TimeoutError:
                pass
        tell(made=sorted(os.listdir("out"), key=int))
        """
    done = run(project, body, nodes=1).assert_passed()
    told = [each.path.rpartition("/")[2] for each in done.events(FileChanged) if "/out/" in each.path]
    assert told and told == done.facts(0)["made"]


def test_a_conflict_between_busy_ranks_has_its_line(project):
    done = run(project, 'get_busy()\nopen("out/summary", "w").write("x")', shared=["out"])
    assert done.only("write-conflict", [0, 1]).source == project.line_of("out/summary")


def test_a_job_that_closes_every_descriptor_gets_no_report_in_a_socket_of_its_own(project):
    body = """
        get_busy()
        os.closerange(3, 100)
        ends = [end for _ in range(10) for end in socket.socketpair()]
        write("after")
        import select
        tell(disturbed=len(select.select(ends, [], [], 0)[0]))
        """
    done = run(project, body, nodes=1).assert_passed()
    assert done.facts(0) == {"disturbed": 0}
    assert f"{project.path}/after" in [each.path for each in done.events(FileChanged)]


def test_open_is_still_pickled_and_still_does_not_bind(project):
    body = """
        import pickle
        earlier = open
        get_busy()
        class Holder:
            opener = open
        Holder().opener("bound", "w").close()
        tell(is_new=open is not earlier, same=[pickle.loads(pickle.dumps(each)) is each for each in (earlier, open)])
        """
    assert run(project, body, nodes=1).assert_passed().facts(0) == {"is_new": True, "same": [True, True]}


@pytest.mark.needs("torch")
def test_a_loaders_workers_hand_over_their_batches_whole_and_in_memory_that_has_no_name(project):
    body = """
        def holders():
            return {line.split()[5].rstrip("0123456789_") for line in open("/proc/self/maps") if "/dev/shm/" in line}

        rows = [(torch.full((3,), float(number)), number) for number in range(40)]
        batches = list(torch.utils.data.DataLoader(rows, batch_size=4, num_workers=2))
        inputs, labels = (torch.cat(each) for each in zip(*batches))
        tell(inputs=inputs[:, 2].tolist(), labels=labels.tolist(), holders=sorted(holders()))
        tell(can_move=hasattr(torch.UntypedStorage, "_swap_data_ptr_"))
        """
    facts = project.torch_job(body, nodes=1).assert_passed().facts(0)
    assert facts["inputs"] == facts["labels"] == list(range(40))
    assert "/dev/shm/#" in facts["holders"]
    assert any("torch" in each for each in facts["holders"]) != facts["can_move"]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_rests_only_while_torch_is_imported(project, is_enabled):
    body = f"""
        import gc
        {is_enabled} or gc.disable()
        import torch
        tell(is_enabled=gc.isenabled(), frozen=gc.get_freeze_count(), full=gc.get_stats()[2]["collections"])
        """
    assert project.job(body, nodes=1).assert_passed().facts(0) == {"is_enabled": is_enabled, "frozen": 0, "full": 0}


@pytest.mark.needs("torch")
def test_a_busy_torch_save_writes_the_same_bytes_and_leaves_the_same_events(project):
    body = f"""
        def save_in(top):
            os.mkdir(top)
            for _ in range(2):
                torch.save(torch.arange(4), f"{{top}}/model.pt")
            try:
                torch.save(0, "absent/model.pt")
            except RuntimeError as error:
                return [open(f"{{top}}/model.pt", "rb").read().hex(), str(error)]

        for top in ("calm", "busy"):
            tell(**{{top: save_in(top)}})
            for number in range({OPENS_BEFORE_ASKING + 20}):
                torch.save(number, f"/tmp/{{number}}.pt")
                time.sleep(0.1 * (number == {OPENS_BEFORE_ASKING}))
        """
    done = project.torch_job(body, nodes=1).assert_passed()
    facts, saves = done.facts(0), [each for each in done.events(FileChanged) if each.path.endswith("/model.pt")]
    assert facts["busy"] == facts["calm"]
    told = [(each.how, each.existed, each.size, each.stack) for each in saves]
    assert len(told) == 4 and told[2:] == told[:2]
    assert [each.path for each in saves[2:]] == [f"{project.path}/busy/model.pt"] * 2
