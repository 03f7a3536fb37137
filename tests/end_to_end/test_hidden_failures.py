"""Failures that an exit status hides or misplaces, and correct jobs that only look like them."""

import pytest
from distlab.protocol.events import Caught

TEE = "sh -c 'python job.py 2>&1 | tee /tmp/log'"


@pytest.mark.parametrize("ending", ["raise ValueError('boom')", "sys.exit(3)", "os.abort()"])
def test_a_crash_behind_tee_is_the_ranks_failure_and_no_early_exit(project, ending):
    finding = project.job(f"barrier()\nif RANK == 1: {ending}\nbarrier()", command=TEE).only("rank-failed", [1])
    assert "pipefail" in finding.fix


def test_a_shell_may_have_programs_that_fail_and_so_may_a_rank(project):
    project.write("optional.py", "import apex")
    project.write("run.sh", "python optional.py | cat\npython job.py || python job.py\npython optional.py || true")
    body = """
        if not os.path.exists("/tmp/tried"):
            write("/tmp/tried")
            raise OSError("at the first try")
        os.system("python optional.py | cat")
        barrier()
    """
    project.job(body, command="sh run.sh").assert_clean()
    project.job("barrier()\nassert RANK == 0", command="sh -c 'python job.py; echo done'").only("rank-failed", [1])


@pytest.mark.parametrize("step", ["python optional.py || true", "python optional.py | tee /tmp/log"])
def test_an_optional_step_may_fail_before_a_launcher_starts_the_ranks(project, step):
    project.write("optional.py", "import apex")
    launch = "torchrun --nnodes 2 --node-rank $NODE_RANK --master-addr $MASTER_ADDR --master-port $MASTER_PORT job.py"
    project.write("run.sh", f"{step}\n{launch}")
    project.job("barrier()", command="sh run.sh", launcher="per-node").assert_passed()


CATCHES = """
    import logging
    def main():
        barrier()
        try:
            RANK and dict()["loss"]
        except KeyError:
            {}
        barrier()
    raise SystemExit(main())
"""


@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        ("sys.exit(1)", "rank-failed"),
        ("os._exit(1)", "rank-failed"),
        ("logging.exception('oh'); return 1", "rank-failed"),
        ("exit()", "left-early"),
    ],
)
def test_an_exception_that_was_caught_before_the_exit_is_shown(project, handler, kind):
    finding = project.job(CATCHES.format(handler)).only(kind, [1])
    assert f"caught KeyError at {project.line_of('loss')}" in " ".join([finding.message, *finding.evidence])


def test_exceptions_that_are_handled_are_no_finding_and_no_flood(project):
    body = """
        import pickle, traceback
        for _ in range(1000):
            try:
                1 / 0
            except ZeroDivisionError:
                traceback.format_exc()
        class Holder:
            leave = sys.exit
        assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
        barrier()
        Holder().leave(0)
    """
    assert 0 < len(project.job(body).assert_clean().events(Caught)) < 200


THREAD = """
    import threading
    barrier()
    thread = threading.Thread(target=lambda: RANK and {}, daemon={})
    thread.start()
    thread.join()
    barrier()
"""


def test_a_dead_thread_fails_the_job_if_python_would_have_waited_for_it(project):
    assert project.job(THREAD.format("1 / 0", False)).only("rank-failed", [1]).source == project.line_of("1 / 0")


@pytest.mark.parametrize(("work", "is_daemon"), [("1 / 0", True), ("socket.gethostbyname('logs.example.org')", False)])
def test_a_dead_daemon_or_a_thread_that_lacked_the_network_is_a_note(project, work, is_daemon):
    (note,) = project.job(THREAD.format(work, is_daemon)).assert_passed().result.notes
    assert (note.kind, note.ranks) == ("dead-thread", [1])


def test_ranks_that_dial_only_their_own_node_never_connected(project):
    body = 'server = socket.create_server(("", 0))\nsocket.create_connection(({}, server.getsockname()[1]))'
    for host in ('"127.0.0.1"', "NODE"):
        assert "never connected" in project.job(body.format(host)).unknown()
    project.job("barrier()", nodes=1, ranks_per_node=2).assert_clean()


RESUMES = """
    RANK or write("out/step", "3")
    barrier()
    start = int(open("out/step").read()) if os.path.exists("out/step") else 0
    for _ in range({}, 5):
        barrier()
"""


def test_a_rank_that_resumes_alone_leaves_early_because_the_other_missed_the_file(project):
    finding = project.job(RESUMES.format("start")).only("missing-on-node", [1])
    assert "exited with 0" in finding.message and "--shared out" in finding.fix
    project.job(RESUMES.format("start"), shared=["out"]).assert_clean()


def test_a_miss_that_did_no_harm_is_a_note_and_one_before_a_crash_is_evidence(project):
    (note,) = project.job(RESUMES.format(0)).assert_passed().result.notes
    assert (note.kind, note.ranks, note.path) == ("missing-on-node", [1], "out/step")
    finding = project.job(RESUMES.format(0) + "    RANK and 1 / 0").only("rank-failed", [1])
    assert "only on node0's disk" in " ".join(finding.evidence)


def test_a_node_that_makes_its_own_folder_or_copy_has_missed_nothing(project):
    body = """
        RANK or (write("out/logs/0.txt"), write("cache/tokens", ""))
        barrier()
        os.makedirs("out/logs", exist_ok=True)
        os.path.exists("cache/tokens") or write("cache/tokens", "")
    """
    project.job(body).assert_clean()


TRIES = {
    "download": ('socket.getaddrinfo("data.example.org", 443)', "no-internet"),
    "bind": ('socket.create_server(("", 8000))', "port-in-use"),
    "dial": ('socket.create_connection(("node0", 7000))', "unreachable"),
}
STOPS = """
    def works():
        try:
            return {attempt}
        except OSError:
            return None
    barrier()
    if RANK == 1:
        has_worked, loss = works(), None
        if {test}:
            raise RuntimeError({words!r})
    barrier()
"""


@pytest.mark.parametrize("attempt", TRIES)
def test_a_jobs_own_error_is_explained_by_what_decided_it_and_not_by_its_words(project, attempt):
    code, cause = TRIES[attempt]
    options = {"condition": ["busy-ports: [8000]"]}
    run = project.job(STOPS.format(attempt=code, test="not has_worked", words="kaputt"), **options)
    assert (run.kinds or run.result.check("run").reason_codes) == [cause], repr(run)
    words = "could not connect: Connection refused, address already in use"
    body = STOPS.format(attempt=code, test="LOCAL_RANK == 0", words=words)
    project.job(body, **options).only("rank-failed", [1])
