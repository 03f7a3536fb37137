"""A warm rank is like a cold one, so a warm start hides no bug."""

import pytest
from distlab.protocol.events import FileChanged, FileRead, Quitting
from support.jobs import Project

PORTRAIT = """
import atexit, ctypes, multiprocessing, platform, random, signal, tempfile, threading, numpy, __main__
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
dist.init_process_group("gloo")
tell(
    own={
        "random": random.random(), "numpy": numpy.random.rand(), "torch": torch.rand(2).tolist(),
        "authkey": bytes(multiprocessing.current_process().authkey).hex(),
    },
    hash=hash("a string"),
    same={
        "environment": dict(os.environ),
        "environment in C": [(getenv(name) or b"").decode() for name in (b"RANK", b"SETTING", b"DISTLAB_PROBE")],
        "threads": [torch.get_num_threads(), threading.active_count()],
        "argv": sys.argv,
        "path": sys.path,
        "main": [__name__, __main__.__file__, __main__.__spec__, sys.modules["__main__"].__dict__ is globals()],
        "hostname": [socket.gethostname(), platform.node(), os.uname().nodename],
        "temporary folder": tempfile.gettempdir(),
        "folder": os.getcwd(),
        "signals": [str(signal.getsignal(each)) for each in (signal.SIGINT, signal.SIGCHLD, signal.SIGPIPE)],
        "stdin": sys.stdin.read(),
    },
)
unclosed = open(f"unclosed{RANK}", "w")
unclosed.write("flushed at exit")
atexit.register(print, "exit handler")
threading.Thread(target=lambda: time.sleep(0.2) or print("last thread")).start()
dist.barrier()
"""


@pytest.fixture(scope="module", params=[pytest.param("docker", marks=pytest.mark.sweep), "namespaces"])
def cold_and_warm_runs(request, shared_lab, tmp_path_factory):
    project = Project(shared_lab, tmp_path_factory.mktemp("guard"), request.param)
    project.write("scratch/keep", "")
    env = ["SETTING=on", "OMP_NUM_THREADS=2", f"TMPDIR={project.path}/scratch"]
    options = {"command": "python job.py --name 'a b'", "env": env}
    # Cold ranks cannot share anything, so two of them are enough to compare with.
    cold = project.torch_job(PORTRAIT, warm=False, **options).assert_clean()
    warm = project.torch_job(PORTRAIT, **options).assert_clean()
    assert warm.result.warm and not cold.result.warm
    return cold, warm, project.torch_job(PORTRAIT, ranks_per_node=2, **options).assert_clean()


def test_a_warm_rank_is_like_a_cold_one(cold_and_warm_runs):
    cold, warm, crowded = cold_and_warm_runs
    for rank in range(2):
        expected, actual = cold.facts(rank)["same"], warm.facts(rank)["same"]
        # A cold rank has this once it has imported torch._dynamo too.
        actual["environment"].pop("TORCHINDUCTOR_CACHE_DIR", None)
        assert actual == expected
        assert warm.log(rank).splitlines()[-2:] == cold.log(rank).splitlines()[-2:] == ["last thread", "exit handler"]
        assert (warm.folder.files / f"node{rank}/unclosed{rank}").read_text() == "flushed at exit"
    for stream in ("random", "numpy", "torch", "authkey"):
        values = [str(crowded.facts(rank)["own"][stream]) for rank in range(4)] + [str(warm.facts(0)["own"][stream])]
        assert len(set(values)) == 5, stream
    assert warm.facts(0)["hash"] != warm.facts(1)["hash"]


def test_string_hashes_differ_on_a_single_node_too(project):
    run = project.job("tell(hash=hash('a'))\nbarrier()", nodes=1, ranks_per_node=2, warm=True).assert_clean()
    assert run.facts(0) != run.facts(1)


EXITS = ["sys.exit(3)", "sys.exit('Address already in use')", "sys.exit(256 + 4)", "exit(6)", "os._exit(5)"]


@pytest.mark.parametrize("ending", [*EXITS, "raise SystemExit(7)", "raise KeyboardInterrupt", "def ("])
def test_the_exit_status_and_last_words_are_the_same(project, ending):
    cold, warm = (project.job(ending, nodes=1, warm=each) for each in (False, True))
    finding, expected = warm.only("rank-failed"), cold.only("rank-failed")
    assert (finding.message, finding.source, finding.evidence) == (expected.message, expected.source, expected.evidence)
    assert ending not in EXITS or finding.source == project.line_of(ending)
    assert warm.log(0) == cold.log(0)


def test_no_stack_shows_how_the_warm_interpreter_was_started(project):
    run = project.job("open('out.txt', 'w').close()\nopen('out.txt').close()\nsys.exit(3)", nodes=1, warm=True)
    stacks = [event.stack for kind in (FileChanged, FileRead, Quitting) for event in run.events(kind)]
    assert len(stacks) >= 3 and not any(file == "<string>" for stack in stacks for file, *_ in stack)


def test_an_edit_always_takes_effect(project):
    for value in (1, 2):
        project.write("settings.py", f"VALUE = {value}")
        run = project.job("import settings\ntell(value=settings.VALUE)", nodes=1, warm=True)
        assert run.assert_clean().facts(0) == {"value": value}


def test_listed_libraries_are_imported_ahead_and_the_jobs_own_modules_never(project):
    project.write("settings.py", "")
    body = "tell(ahead=[name for name in ('wave', 'settings', 'torch') if name in sys.modules])"
    run = project.job(body, nodes=1, set={"warm": ["wave", "settings"]}).assert_passed()
    assert run.facts(0) == {"ahead": ["wave", "torch"]}
    assert ["settings was not imported ahead" in note.message for note in run.result.notes] == [True]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"command": "sh -c 'python job.py'"}, "sh is not"),
        ({"command": "python -O job.py"}, "option -O"),
        ({"env": ["PYTHONHASHSEED=1"]}, "PYTHONHASHSEED"),
        ({"env": ["TORCH_LOGS=dynamo"]}, "TORCH_LOGS"),
        ({"env": ["PYTHONPATH=vendor/site-packages"]}, "PYTHONPATH"),
    ],
)
def test_what_cannot_start_warm_starts_cold_with_a_note(project, options, why):
    run = project.job("tell(is_warm='torch' in sys.modules)", nodes=1, warm=True, **options).assert_passed()
    assert run.facts(0) == {"is_warm": False}
    assert [why in note.message for note in run.result.notes] == [True]


def test_a_module_of_the_jobs_wins_over_one_that_was_imported_ahead(project):
    project.write("statistics.py", "MINE = True")
    project.job("import statistics\nassert statistics.MINE", nodes=1, warm=True).assert_passed()


def test_a_job_may_put_its_own_folders_on_pythonpath(project):
    project.write("src/settings.py", "")
    body = "import settings\ntell(path=sys.path, file=settings.__file__)"
    cold, warm = (project.job(body, nodes=1, warm=each, env=["PYTHONPATH=src:."]) for each in (False, True))
    assert warm.assert_clean().facts(0) == cold.assert_clean().facts(0)


@pytest.mark.parametrize("name", ["statistics", "sitecustomize", "usercustomize"])
def test_a_folder_on_pythonpath_that_would_change_an_import_starts_cold(project, name):
    project.write(f"src/{name}.py", "")
    run = project.job("tell(is_warm='torch' in sys.modules)", nodes=1, warm=True, env=["PYTHONPATH=src"])
    assert run.assert_passed().facts(0) == {"is_warm": False}
    assert [f"{name}.py" in note.message for note in run.result.notes] == [True]
