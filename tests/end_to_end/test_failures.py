"""A job that fails gets one finding, which names the cause and not its victims."""

import pytest


@pytest.fixture
def project(cold_and_warm):
    return cold_and_warm


def test_an_exceptions_colours_are_left_out(project):
    run = project.job(r"assert RANK == 0, 'only if you \x1b[1mtrust\x1b[0m it'")
    assert "only if you trust it" in run.only("rank-failed", [1]).message


def test_the_rank_that_raised_is_first_though_its_victims_exit_before_it(project):
    run = project.job(
        """
        import peers
        barrier()
        if RANK == 2:
            try:
                raise ValueError("a bad batch")
            finally:
                peers._links[0].close()
                time.sleep(1)
        barrier()
        RANK or write("out/model.pt")
        """,
        ranks_per_node=2,
        rank_zero_only=["out/*.pt"],
    )
    finding = run.only("rank-failed", [2])
    assert "ValueError" in finding.message and finding.source == project.line_of("a bad batch")
    assert any("out/*.pt" in each for each in finding.consequences)


@pytest.mark.parametrize(
    ("ending", "told"),
    [("sys.exit(3)", "status 3"), ("os.abort()", "SIGABRT"), ("import ctypes; ctypes.string_at(0)", "SIGSEGV")],
)
def test_a_rank_that_ends_without_an_exception(project, ending, told):
    run = project.job(f"barrier()\nif RANK == 1: {ending}\nbarrier()")
    assert told in run.only("rank-failed", [1]).message


def test_a_command_that_does_not_exist(project):
    assert "command not found" in repr(project.run(command="pythn train.py", launcher="env"))


def test_a_rank_that_leaves_while_it_is_needed(project):
    project.job("for _ in range(2 if RANK == 1 else 3): barrier()", nodes=3).only("left-early", [1])
    project.job("for _ in range(3): barrier()\ntime.sleep(0.3 * RANK)", nodes=3).assert_clean()


def test_a_timeout_shows_where_the_ranks_are(project):
    run = project.job("barrier()\nif RANK == 1:\n    time.sleep(600)", timeout=12 if project.defaults["warm"] else 4)
    assert run.only("timeout", [1]).source == project.line_of("sleep(600)")


def test_ranks_that_never_connect_have_tested_nothing(project):
    assert "independent: true" in project.job("print('alone')").unknown()
    project.job("print('alone')", independent=True).assert_clean()


def test_a_job_that_does_not_survive_a_fault_names_it(project):
    faults = {"faults": [{"kill": {"rank": 1}, "when": {"output": "now"}}]}
    run = project.job("barrier()\nprint('now')\nRANK and time.sleep(600)\nbarrier()", set=faults)
    assert "`kill`" in run.only("rank-failed", [1]).message


OWN_PIPE = """
    barrier()
    if RANK == 1:
        time.sleep(0.3)
        reader, writer = os.pipe()
        os.close(reader)
        os.write(writer, b"log")
"""
SOCKET_TO_RANK_ZERO = """
    import peers
    barrier()
    while RANK == 1:
        peers._links[0].send(b".")
        time.sleep(0.05)
"""


def test_a_broken_pipe_is_blamed_on_a_rank_that_left_only_if_it_led_there(project):
    project.job(OWN_PIPE).only("rank-failed", [1])
    project.job(SOCKET_TO_RANK_ZERO).only("left-early", [0])


def test_a_crash_after_a_failed_look_up_is_the_jobs_own(project):
    body = """
        barrier()
        try:
            socket.gethostbyname("telemetry.example.org")
        except OSError:
            pass
        if RANK == 1:
            raise ValueError("network output is NaN")
    """
    project.job(body).only("rank-failed", [1])
