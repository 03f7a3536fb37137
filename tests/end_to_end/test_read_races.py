"""Reads that nothing orders after their write. `after` fixes who comes first, in a way that the lab cannot see."""

import textwrap

import pytest

HELPERS = """
import glob
def done(name):
    os.mknod(f"out/{name}.fifo", 0o10600)
def after(name):
    while not os.access(f"out/{name}.fifo", os.F_OK):
        time.sleep(0.005)
"""


def run(project, body, start=None):
    project.write("out/old", "the caller's")
    return (start or project.job)(HELPERS + textwrap.dedent(body), shared=["out"])


READS = {
    "an old copy": ("out/old", 'open("out/old").read()'),
    "a test": ("out/new", 'os.path.exists("out/new")'),
    "a glob": ("out/part0.json", 'glob.glob("out/part*.json")'),
    "a listing": ("out/part0", 'write("out/part1"); [open(f"out/{n}") for n in os.listdir("out") if "part" in n]'),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_that_comes_first_is_a_race_unless_a_barrier_says_so(project, read):
    path, code = READS[read]
    body = f"""
        barrier()
        if RANK:
            {code}
            done("read")
        ORDER
        RANK or (after("read"), open("{path}", "w").write("x"))
        barrier()
    """
    finding = run(project, body.replace("ORDER", "")).only("read-race", [1])
    assert (finding.path, finding.source) == (path, project.line_of(code))
    assert "rank 0" in finding.message and project.line_of('"w").write("x")') in finding.fix
    run(project, body.replace("ORDER", "barrier()")).assert_clean()


def test_a_barrier_does_not_help_if_the_file_is_not_flushed(project):
    body = """
        if RANK == 0:
            file = open("out/new", "w")
            file.write("results")
            FLUSH
        barrier()
        RANK and open("out/new").read()
        barrier()
        RANK or (file.write("more"), file.close())
    """
    assert "0 of 11 bytes" in run(project, body.replace("FLUSH", "")).only("read-race", [1]).message
    run(project, body.replace("FLUSH", "file.flush()")).assert_clean()


LATE_READ = """
    MEET
    if RANK == 0:
        write("out/new")
        SIGNAL
        done("write")
    else:
        after("write")
        WAIT
        open("out/new").read()
    MEET
"""
ORDERS = {
    "a marker": ('write("out/ready", "")', 'assert os.path.exists("out/ready")'),
    "a lock": ("lock()", "lock()"),
    "a message": ('peers._links[0].send(b"!")', "peers._links[0].recv(1)"),
}
LOCK = """
    import fcntl, peers
    def lock():
        with open("out/guard", "w") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
"""


def late_read(signal, wait, meet="barrier()"):
    return LOCK + LATE_READ.replace("SIGNAL", signal).replace("WAIT", wait).replace("MEET", meet)


def test_a_read_that_is_late_by_luck_is_a_note_that_names_the_test(project):
    (note,) = run(project, late_read("", "")).assert_passed().result.notes
    assert (note.kind, note.ranks) == ("unordered-read", [1]) and "slow-disk: {rank: 0" in note.message


@pytest.mark.parametrize("order", ORDERS)
def test_more_than_a_barrier_orders_two_ranks(project, order):
    run(project, late_read(*ORDERS[order])).assert_clean()


def test_a_rank_that_polls_is_in_no_race(project):
    body = """
        barrier()
        RANK or (after("miss"), write("out/draft"), os.rename("out/draft", "out/new"))
        while RANK and not os.path.exists("out/new"):
            os.access("out/miss.fifo", os.F_OK) or done("miss")
        open("out/new").read()
    """
    run(project, body).assert_clean()


@pytest.mark.parametrize("look", ['os.path.exists("out/new")', 'glob.glob("out/n*")', 'open("out/old").read()'])
def test_ranks_that_all_look_before_rank_zero_writes_got_what_they_were_meant_to(project, look):
    body = f"""
        barrier()
        {look}
        done("look") if RANK else (after("look"), write("out/new"), write("out/old"))
        barrier()
    """
    run(project, body).assert_clean()


SAVERS = {
    "a thread": ("saver = threading.Thread(target=save, args=[epoch]); saver.start()", "saver.join()"),
    "a pool's thread": ("saver = pool.submit(save, epoch)", "saver.result()"),
    "a child": ("saver = multiprocessing.Process(target=save, args=[epoch]); saver.start()", "saver.join()"),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_barrier_does_not_wait_for_a_save_in_the_background(project, saver):
    start, join = SAVERS[saver]
    body = f"""
        import concurrent.futures, multiprocessing, threading
        pool, saver = concurrent.futures.ThreadPoolExecutor(1), None
        def save(epoch):
            done(f"saving{{epoch}}"), [after(f"loaded{{LOADED}}-{{rank}}") for rank in range(2) if LOADED >= 0]
            write("out/draft", str(epoch)), os.replace("out/draft", "out/old")
        for epoch in range(2):
            if RANK == 0:
                saver and {join}
                {start}
                after(f"saving{{epoch}}"), WAIT
            barrier()
            open("out/old").read(), done(f"loaded{{epoch}}-{{RANK}}")
        saver and {join}
    """
    finding = run(project, body.replace("LOADED", "epoch").replace("WAIT", "")).only("read-race", [1])
    assert (finding.path, finding.source) == ("out/old", project.line_of('open("out/old")'))
    assert "wait for" in finding.fix
    run(project, body.replace("LOADED", "epoch - 1").replace("WAIT", join)).assert_clean()


def test_a_miss_does_no_harm_if_the_rank_reads_the_file_after_a_barrier(project):
    body = """
        barrier()
        RANK and (os.path.exists("out/new"), done("look"))
        RANK or (after("look"), write("out/new"))
        barrier()
        open("out/new").read()
    """
    run(project, body).assert_clean()


def test_polling_for_a_file_that_is_written_in_place_is_a_race(project):
    body = """
        barrier()
        if RANK == 0:
            after("miss")
            with open("out/new", "w") as file:
                print("a part", file=file, flush=True), after("read"), print("the rest", file=file)
        while not os.path.exists("out/new"):
            os.access("out/miss.fifo", os.F_OK) or done("miss")
        RANK and (open("out/new").read(), done("read"))
        barrier()
    """
    assert "still writing" in run(project, body).only("read-race", [1]).message


def test_torchs_calls_order_ranks_and_a_group_orders_only_its_members(project):
    body = """
        dist.init_process_group("gloo")
        store, alone = dist.distributed_c10d._get_default_store(), [dist.new_group([rank]) for rank in range(2)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ways = {
            "backward": lambda: model(torch.ones(1)).backward(),
            "send": lambda: dist.recv(torch.ones(1), 0) if RANK else dist.send(torch.ones(1), 1),
            "store": lambda: store.get("key") if RANK else store.set("key", "set"),
            "monitored": dist.monitored_barrier,
            "method": dist.new_group().monitored_barrier,
            "nothing": lambda: dist.barrier(alone[RANK]),
        }
        for name, way in ways.items():
            after(name) if RANK else (write(f"out/{name}"), done(name))
            way()
            exec(compile("open(f'out/{name}').read()", name, "exec"))
        dist.destroy_process_group()
    """
    assert [note.path for note in run(project, body, project.torch_job).assert_passed().result.notes] == ["out/nothing"]


def test_a_test_that_a_broadcast_overrules_is_no_race(project):
    body = """
        dist.init_process_group("gloo")
        RANK or (after("look"), write("out/new"))
        is_there = torch.tensor(int(os.path.exists("out/new")))
        RANK and done("look")
        dist.AGREE
        dist.destroy_process_group()
    """
    run(project, body.replace("AGREE", "broadcast(is_there, 0)"), project.torch_job).assert_clean()
    run(project, body.replace("AGREE", "barrier()"), project.torch_job).only("read-race", [1])
