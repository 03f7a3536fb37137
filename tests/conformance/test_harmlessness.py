"""Watching changes no result, and a careless job harms nothing of the caller's."""

import pytest


@pytest.fixture
def project(project_on_each_runtime):
    return project_on_each_runtime


def test_no_call_fails_or_repeats_under_a_timer_signal_while_children_exit(project):
    """It calls the C library itself, since Python would hide an EINTR by trying again."""
    run = project.job(
        """
        import ctypes, select, signal
        libc = ctypes.CDLL(None, use_errno=True)
        errors, ticks = [], []

        def checked(result):
            if result < 0:
                errors.append(ctypes.get_errno())
            return result

        def fork_children():
            for _ in range(150):
                if os.fork() == 0:
                    time.sleep(0.01)
                    os._exit(0)

        fork_children()
        events = ctypes.create_string_buffer(64)
        with select.epoll() as poller:
            checked(libc.epoll_wait(poller.fileno(), events, 1, 300))
        fork_children()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for number in range(400):
            name = b"file%d" % number
            libc.close(checked(libc.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644)))
            checked(libc.rename(name, name + b".done"))
            checked(libc.mkdir(name, 0o755))
            log = checked(libc.open(b"log", os.O_CREAT | os.O_APPEND | os.O_WRONLY, 0o644))
            checked(libc.write(log, b"x", 1))
            libc.close(log)
            checked(libc.unlink(name + b".done"))
        signal.setitimer(signal.ITIMER_REAL, 0)
        statuses = [os.wait()[1] for _ in range(300)]
        tell(errors=errors, written=os.path.getsize("log"), had_ticks=len(ticks) > 10, statuses=sum(statuses))
        """,
        nodes=1,
    ).assert_clean()
    assert run.facts(0) == {"errors": [], "written": 400, "had_ticks": True, "statuses": 0}


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / "home"
    for name in (".ssh/id_ed25519", ".cache/models/weights", "notes.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("the caller's")
    monkeypatch.setenv("HOME", str(folder))
    return folder


def test_a_job_that_deletes_its_project_and_home_harms_neither(project, home):
    project.write("data/set.txt", "the caller's")
    run = project.job(
        """
        tell(home=[os.path.join(parent, name) for parent, _, names in os.walk(os.environ["HOME"]) for name in names])
        barrier()
        RANK or subprocess.run(["rm", "-rf", os.getcwd(), os.environ["HOME"]], stderr=subprocess.DEVNULL)
        barrier()
        tell(data=os.listdir("data"))
        """,
        shared=["data"],
        mount=["~/.cache/models"],
    ).assert_clean()
    assert run.facts(0) == {"home": [f"{home}/.cache/models/weights"], "data": []}
    kept = [path for folder in (home, project.path / "data") for path in folder.rglob("*") if path.is_file()]
    assert [path.read_text() for path in kept] == ["the caller's"] * 4


def test_a_variable_reaches_a_node_only_if_asked_for_and_is_masked_everywhere(project, monkeypatch):
    monkeypatch.setenv("ASKED_TOKEN", "tok_4f9a8b7c6d5e")
    monkeypatch.setenv("OTHER_TOKEN", "tok_000000000000")
    run = project.job(
        """
        token = os.environ["ASKED_TOKEN"]
        tell(length=len(token), other=os.getenv("OTHER_TOKEN"))
        print("logging in with", token)
        subprocess.run(["true", token])
        write(f"{token}.{RANK}.txt", "x" * (2**18 - 5) + token)
        barrier()
        raise PermissionError(f"{token} was refused")
        """,
        env=["ASKED_TOKEN"],
    )
    assert run.facts(0) == {"length": 16, "other": None}
    assert "**************** was refused" in run.only("rank-failed").message
    for path in run.folder.path.rglob("*"):
        assert "4f9a8b7c" not in str(path) and (path.is_dir() or b"4f9a8b7c" not in path.read_bytes()), path


def test_a_jobs_links_lead_the_lab_to_nothing_outside_the_run(project, home):
    run = project.job(
        f"""
        os.symlink("{home}/notes.txt", "metrics.json")
        write("out/notes.txt", "the job's")
        os.rename("out", "elsewhere")
        os.symlink("{home}", "out")
        write("swapped")
        os.remove("swapped")
        os.symlink("{home}/.ssh/id_ed25519", "swapped")
        os.mkfifo("pipe")
        """,
        nodes=1,
        set={"checks.metrics": [{"published": {"json": "metrics.json", "key": "loss"}, "equals": 1}]},
    )
    run.only("metric-mismatch")
    assert (home / "notes.txt").read_text() == "the caller's"
    for path in run.folder.path.rglob("*"):
        assert not path.is_symlink() and (path.is_dir() or path.read_bytes() != b"the caller's")
    assert (run.folder.files / "node0/elsewhere/notes.txt").read_text() == "the job's"
