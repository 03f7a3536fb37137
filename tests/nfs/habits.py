"""What two clients of one network folder see of each other. The same habits run on a real NFS and in the lab.

A habit gets the two clients, `a` and `b`. To call one runs a line of Python there, in which `d` is the habit's own
folder, and `f` and `g` are paths in it. The answer is the line's value, or the name of its error.

    habits.py SET mounts FOLDER_A FOLDER_B    both clients are mounts of this machine
    habits.py SET ranks FOLDER                each is a rank
"""

import contextlib
import errno
import fcntl
import json
import mmap
import os
import shutil
import sqlite3
import sys
import threading
import time
from multiprocessing import connection
from pathlib import Path

ATTRIBUTE_S, MISSING_S = 3, 9
_PORT, _PATIENCE_S = 29400, 40
HABITS = {"files": [], "shared": [], "local": [], "none": []}
"""The habits of files, and those of locks for each value of the condition's `locks`."""


def habit(function):
    HABITS["files"].append(function)


def lock_habit(function):
    for locks in ("shared", "local", "none"):
        HABITS[locks].append(function)


def when(client, line):
    """How long it takes for a line to come true, by the cache whose time that is."""
    began = time.monotonic()
    if client(line) is True:
        return "at once"
    while (waited := time.monotonic() - began) < 2 * MISSING_S:
        if client(line) is True:
            return "after the attribute time" if waited < (ATTRIBUTE_S + MISSING_S) / 2 else "after the missing time"
        time.sleep(0.2)
    return "never"


def put(path, text="old", mode="w"):
    with open(path, mode) as file:
        file.write(text)


def meet(b):
    """Linux does not cache a name if the answer about it is the first to show that its folder has changed."""
    b("f.exists()"), b("f.exists()")


def both(a, b, line):
    return [a(line), b(line)]


@habit
def new_file_that_was_never_looked_for(a, b):
    a("put(f)")
    return when(b, "f.exists()")


@habit
def new_file_after_a_miss(a, b):
    b("f.exists()"), a("put(f)")
    return when(b, "f.exists()")


@habit
def open_after_a_miss(a, b):
    b("f.exists()"), a("put(f)")
    return b("f.read_text()")


@habit
def a_listing_clears_a_miss(a, b):
    b("f.exists()"), a("put(f)")
    return b("os.listdir(d), f.exists()")


@habit
def a_change_of_its_own_clears_a_miss(a, b):
    b("f.exists()"), a("put(f)"), b("put(g)")
    return b("f.exists()")


@habit
def a_miss_outlasts_its_own_earlier_change(a, b):
    b("f.exists()"), b("put(g)"), a("put(f)")
    return b("f.exists()")


@habit
def a_look_for_a_new_name_clears_a_miss(a, b):
    b("f.exists()"), a("put(f)")
    return b("g.exists(), f.exists()")


@habit
def what_it_removed_stays_missing(a, b):
    b("put(f); f.unlink()"), a("put(f)")
    return b("f.exists()")


@habit
def what_it_renamed_away_is_looked_for_again(a, b):
    b("put(f); f.rename(g)"), a("put(f)")
    return b("f.exists()")


@habit
def second_listing(a, b):
    b("os.listdir(d)"), a("put(f)")
    return b("os.listdir(d)")


@habit
def makedirs_after_a_miss(a, b):
    b("f.exists()"), a("f.mkdir()")
    return b("os.makedirs(f, exist_ok=True)")


@habit
def file_in_a_folder_that_was_missed(a, b):
    b("f.exists()"), a("f.mkdir()")
    return b("put(f / 'inner')")


@habit
def append_to_what_was_missed(a, b):
    b("f.exists()"), a("put(f)")
    return b("put(f, 'new', 'a'), f.read_text()")


@habit
def exclusive_creation_ignores_the_cache(a, b):
    b("f.exists()"), a("put(f)")
    taken = b("put(f, mode='x')")
    b("f.exists()"), a("f.unlink()")
    return taken, b("put(f, mode='x')")


@habit
def mkdir_of_what_another_removed(a, b):
    a("f.mkdir()"), meet(b), a("f.rmdir()")
    return b("f.exists()"), b("f.mkdir()")


@habit
def removal_after_a_miss(a, b):
    b("f.exists()"), a("put(f)")
    return b("f.unlink()")


@habit
def size_by_stat(a, b):
    a("put(f)"), meet(b), a("put(f, 'more', 'a')")
    return when(b, "f.stat().st_size == 7")


@habit
def times_by_stat(a, b):
    a("put(f)"), meet(b), a("os.utime(f, ns=(1, 1234567891234))")
    return when(b, "f.stat().st_mtime_ns == 1234567891234")


@habit
def mode_by_stat(a, b):
    a("put(f)"), meet(b), a("f.chmod(0o600)")
    return when(b, "f.stat().st_mode & 0o777 == 0o600")


@habit
def close_to_open(a, b):
    a("put(f)"), meet(b), b("f.read_text()"), a("put(f, 'newer')")
    return b("f.read_text(), f.stat().st_size")


@habit
def written_and_not_closed(a, b):
    a("x = open(f, 'w+b', 0); x.write(b'data')"), meet(b)
    return b("f.read_text()"), a("os.pread(x.fileno(), 4, 0).decode()"), a("x.close()"), b("f.read_text()")


@habit
def written_and_synced(a, b):
    a("x = open(f, 'wb', 0); x.write(b'data'); os.fsync(x.fileno())")
    return b("f.read_text()")


@habit
def the_writers_stat_sends_its_writes(a, b):
    a("x = open(f, 'wb', 0); x.write(b'data')")
    return a("f.stat().st_size"), b("f.read_text()")


@habit
def reading_on_in_a_file_that_has_grown(a, b):
    a("put(f)"), b("x = open(f, 'rb', 0); x.read()"), a("put(f, 'more', 'a')")
    return when(b, "x.read(4) == b'more'")


@habit
def open_after_a_replacement(a, b):
    a("put(f)"), meet(b), b("f.read_text()"), a("put(g, 'new'); g.replace(f)")
    return b("f.read_text()")


@habit
def open_after_a_rotation(a, b):
    a("put(f)"), meet(b), b("f.read_text()"), a("f.rename(g); put(f, 'new')")
    return b("f.read_text()"), when(b, "f.read_text() == 'new'")


@habit
def exists_after_a_removal(a, b):
    a("put(f)"), meet(b), a("f.unlink()")
    return when(b, "not f.exists()")


@habit
def open_after_a_removal(a, b):
    a("put(f)"), meet(b), a("f.unlink()")
    return b("f.read_text()"), b("f.exists()")


@habit
def read_after_a_removal(a, b):
    a("put(f)"), b("x = open(f, 'rb', 0)"), a("f.unlink()")
    time.sleep(ATTRIBUTE_S + 1)
    return b("x.read(3).decode()")


@habit
def write_after_a_removal(a, b):
    b("x = open(f, 'wb', 0)"), a("f.unlink()")
    return b("x.write(b'data')"), b("x.close()")


@habit
def folder_that_was_made_again(a, b):
    a("f.mkdir()"), meet(b), b("os.listdir(f)"), a("f.rmdir(); f.mkdir(); put(f / 'inner')")
    time.sleep(ATTRIBUTE_S + 1)
    return b("(f / 'inner').read_text()")


@habit
def removing_a_folder_with_an_open_file(a, b):
    a("f.mkdir(); x = open(f / 'log', 'w')")
    refusal, names = a("shutil.rmtree(f)"), b("[name[:4] for name in os.listdir(f)]")
    return refusal, names, a("next(f.iterdir()).unlink()"), a("x.close()"), when(b, "os.listdir(f) == []")


@habit
def replacing_a_file_that_is_open(a, b):
    a("put(f); x = open(f); put(g, 'new'); g.replace(f)")
    return a("x.read(), sorted(name[:4] for name in os.listdir(d))")


@habit
def appends_from_both(a, b):
    a("put(f, '')"), both(a, b, "x = open(f, 'ab', 0)")
    for _ in range(10):
        both(a, b, "x.write(b'line ')")
    both(a, b, "x.close()")
    return a("len(f.read_text().split())")


@habit
def appends_in_turn(a, b):
    for _ in range(10):
        both(a, b, "put(f, 'line ', 'a')")
    return a("len(f.read_text().split())")


@habit
def hard_links(a, b):
    a("put(f); os.link(f, g); f.unlink(); put(g, 'more', 'a'); os.link(g, d / 'h')")
    return b("g.read_text(), g.stat().st_nlink, g.samefile(d / 'h')"), b("os.link(g, d / 'h')")


@habit
def a_link_that_is_pointed_elsewhere(a, b):
    a("f.symlink_to('one')"), meet(b), b("os.readlink(f)"), a("g.symlink_to('two'); g.replace(f)")
    return b("os.readlink(f)"), when(b, "os.readlink(f) == 'two'")


@habit
def writing_through_a_mapping(a, b):
    a("put(f, 'xxxx'); x = open(f, 'r+b'); m = mmap.mmap(x.fileno(), 0); m[1:3] = b'ab'; m.flush()")
    return b("x = open(f, 'rb')"), b("mmap.mmap(x.fileno(), 0, access=mmap.ACCESS_READ)[:].decode()")


@habit
def a_file_past_four_gigabytes(a, b):
    a("x = open(f, 'wb'); x.seek(5 << 30); x.write(b'end'); x.close()")
    return b("x = open(f, 'rb'); x.seek(-4, 2)"), b("x.tell(), list(x.read())"), a("os.truncate(f, 2)")


@habit
def parts_of_one_file(a, b):
    a("put(f, ''); os.truncate(f, 8192)"), both(a, b, "x = open(f, 'r+b', 0)")
    a("x.write(b'a' * 4096)"), b("x.seek(4096); x.write(b'b' * 4096)"), both(a, b, "x.close()")
    return both(a, b, "f.read_text()[4094:4098]")


@lock_habit
def flock_from_both(a, b):
    a("put(f)"), both(a, b, "x = open(f, 'r+')")
    return both(a, b, "fcntl.flock(x, EXCLUSIVE)")


@lock_habit
def flock_twice_on_one_client(a, b):
    a("put(f); x, y = open(f, 'r+'), open(f, 'r+')")
    return a("fcntl.flock(x, EXCLUSIVE)"), a("fcntl.flock(y, EXCLUSIVE)")


@lock_habit
def flock_for_sharing(a, b):
    a("put(f)"), both(a, b, "x = open(f)")
    return both(a, b, "fcntl.flock(x, fcntl.LOCK_SH | fcntl.LOCK_NB)")


@lock_habit
def flock_on_a_file_that_is_open_for_reading(a, b):
    a("put(f); x = open(f)")
    return a("fcntl.flock(x, EXCLUSIVE)")


@lock_habit
def flock_against_lockf(a, b):
    a("put(f)"), both(a, b, "x = open(f, 'r+')")
    return a("fcntl.flock(x, EXCLUSIVE)"), b("fcntl.lockf(x, EXCLUSIVE)")


@lock_habit
def locks_on_ranges(a, b):
    a("put(f)"), both(a, b, "x = open(f, 'r+')")
    return a("fcntl.lockf(x, EXCLUSIVE, 9)"), b("fcntl.lockf(x, EXCLUSIVE, 9, 9)"), b("fcntl.lockf(x, EXCLUSIVE, 1, 8)")


@lock_habit
def closing_ends_a_lock(a, b):
    a("put(f)"), both(a, b, "x = open(f, 'r+')"), a("fcntl.flock(x, EXCLUSIVE)"), a("x.close()")
    return b("fcntl.flock(x, fcntl.LOCK_EX)")


@lock_habit
def appends_under_a_lock(a, b):
    a("put(f, '')"), both(a, b, "x = open(f, 'ab', 0)")
    for _ in range(10):
        both(a, b, "fcntl.flock(x, fcntl.LOCK_EX); x.write(b'line '); fcntl.flock(x, fcntl.LOCK_UN)")
    both(a, b, "x.close()")
    return a("len(f.read_text().split())")


@lock_habit
def sqlite_in_turn(a, b):
    both(a, b, "db = sqlite3.connect(f, 0.1, isolation_level=None, check_same_thread=False)")
    a("db.execute('create table t (n)') and None")
    both(a, b, "db.execute('insert into t values (1)') and None")
    return a("db.execute('select count(*) from t').fetchone()"), both(a, b, "db.execute('begin immediate') and None")


EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB
_FOR_THE_LINES = (mmap, shutil)


def client_in(folder):
    names = globals() | {"d": Path(folder), "f": Path(folder, "f"), "g": Path(folder, "g")}

    def run(line):
        # Version 3 goes by times, and misses a change that comes within the same tick of the server's clock.
        time.sleep(0.02)
        try:
            code = compile(line, "line", "eval")
        except SyntaxError:
            code = compile(line, "line", "exec")
        try:
            return eval(code, names)
        except OSError as error:
            return errno.errorcode[error.errno]
        except sqlite3.Error as error:
            return str(error)

    return run


def client_on_rank_one(folder):
    for _ in range(600):
        with contextlib.suppress(ConnectionRefusedError):
            line = connection.Client(("node1", _PORT))
            break
        time.sleep(0.05)
    line.send(folder)
    return lambda text: line.send(text) or line.recv()


def serve_as_rank_one(count):
    def serve(line):
        run = client_in(line.recv())
        while (text := line.recv()) is not None:
            line.send(run(text))
        line.send(None)

    with connection.Listener(("", _PORT), backlog=count) as listener:
        for _ in range(count):
            threading.Thread(target=serve, args=(listener.accept(),)).start()


def answers(habits, first, second, make_second):
    """The habits run overlap, since many of them wait."""

    found = dict.fromkeys((each.__name__ for each in habits), "no answer")

    def answer(function, a, b):
        both(a, b, "os.listdir(d)")
        found[function.__name__] = function(a, b)
        if make_second is client_on_rank_one:
            b(None)

    for name in found:
        os.mkdir(f"{first}/{name}")
    threads = []
    for function, name in zip(habits, found, strict=True):
        clients = client_in(f"{first}/{name}"), make_second(f"{second}/{name}")
        threads.append(threading.Thread(target=answer, args=(function, *clients), daemon=True))
        threads[-1].start()
        # On its own for as long as it has work to do, so that no cache runs out under load.
        threads[-1].join(0.5)
    deadline = time.monotonic() + _PATIENCE_S
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return found


def main(name, kind, *folders):
    if kind == "mounts":
        found = answers(HABITS[name], *folders, client_in)
    elif os.environ["RANK"] == "1":
        return serve_as_rank_one(len(HABITS[name]))
    else:
        found = answers(HABITS[name], *folders, *folders, client_on_rank_one)
    print("ANSWERS", json.dumps({name: found}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
