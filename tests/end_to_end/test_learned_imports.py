"""What a job imported is imported ahead the next time, and the job cannot tell."""

import json
import os
import shutil
import sys
import venv

import pytest
from benchmarks.commands import JOBS
from distlab.lab.runner import Runner
from support.jobs import Project
from support.kept import family_of
from support.labs import wait_until

pytestmark = pytest.mark.needs("namespaces")

# A made-up library says whether it was imported before its rank began, and takes long enough to be worth learning.
STAMP = "import sys as _sys\nAHEAD = not hasattr(_sys, 'rank_has_begun')\n"
PRELUDE = "import os, sys; from peers import *; sys.rank_has_begun = True; import slow\n"
UNSAFE = {
    "thread": "import threading, time; threading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
    "open_socket": "import socket; line = socket.socket()",
    "open_file": "file = open(__file__)",
    "writer": "import os; os.makedirs('/tmp/made-on-import', exist_ok=True)",
    "program": "import subprocess; subprocess.run(['true'])",
    "identifier": "import uuid; ID = uuid.uuid4()",
    "generator": "import random; GENERATOR = random.Random()",
    "drawer": "import random; NUMBER = random.random()",
    "seeder": "import random; random.seed(1)",
    "rank": "import os; RANK = os.environ.get('RANK')",
    "host": "import socket; HOST = socket.gethostname()",
    "pid": "from os import getpid; PID = getpid()",
    "arguments": "import sys; IS_VERBOSE = '-v' in sys.argv",
    "folder": "import pathlib; HERE = pathlib.Path.cwd()",
    "handler": "import signal; signal.signal(signal.SIGUSR1, print)",
    "crasher": "import os\nif AHEAD: os.abort()",
    "quitter": "if AHEAD: raise SystemExit(1)",
    "user_of_unsafe": "import innocent, unsafe_thread",
    "user_of_editable": "import editable",
}
LIBRARIES = {
    **{f"unsafe_{name}": source for name, source in UNSAFE.items()},
    "slow": "import time\nend = time.thread_time() + 0.05\nwhile time.thread_time() < end: pass",
    "sleeper": "import time\nif AHEAD: time.sleep(999)",
    **{f"{letter}_library": "" for letter in "abcdef"},
    "innocent": "",
    "package/__init__": "",
    "package/part": "import innocent",
    "user_of_innocent": "import innocent",
    "settings_reader": "import os, innocent; VALUE = os.environ.get('SETTING')",
    "settings_scanner": "import os; FOUND = [k for k in dict(os.environ) if k.startswith('SETTINGS_SCANNER_')]",
    "file_reader": "import os; HAS_FILE = os.path.exists(os.path.expanduser('~/.readerrc'))",
    "once_only": "import os, sys; os.getenv('SETTING'); assert not hasattr(sys, 'once'); sys.once = True",
    "optional_user": "try:\n    import extra\nexcept ImportError:\n    extra = None",
    "borrower": "from json import dumps as dump; from sys import argv",
    "effects": """
import atexit, json, os, warnings
print("a greeting")
os.environ["FROM_EFFECTS"] = "yes"
atexit.register(print, "a farewell")
warnings.filterwarnings("ignore", "tiresome")
_loads = json.loads
def loads(text): return ["patched", _loads(text)]
json.loads = loads
""",
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    venv.create(folder / "venv", symlinks=True)
    packages = folder / f"venv/lib/python3.{sys.version_info[1]}/site-packages"
    (packages / "package").mkdir()
    for name, source in LIBRARIES.items():
        (packages / f"{name}.py").write_text(STAMP + source)
    (folder / "source").mkdir()
    (folder / "source/editable.py").write_text(STAMP)
    (packages / "editable.pth").write_text(str(folder / "source"))
    return folder / "venv/bin/python"


@pytest.fixture(scope="module")
def lab():
    with Runner() as lab:
        yield lab


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/distlab/imports"


class Learner(Project):
    def tell(self, body, **options):
        """What rank 0 tells, in a run with no note."""
        return self.try_out(body, **options).assert_clean().facts(0)

    def try_out(self, body, **options):
        return self.job(body, PRELUDE, **{"nodes": 1, "warm": True} | options)

    def ahead(self, *names, **options):
        """Which of these a job that imports them all finds imported ahead."""
        body = f"import {', '.join(names)}\ntell(ahead=[each for each in {names} if sys.modules[each].AHEAD])"
        return self.tell(body, **options)["ahead"]


@pytest.fixture
def learner(request, lab, python, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTLAB_PYTHON", str(python))
    return Learner(lab, tmp_path, getattr(request, "param", "namespaces"))


@pytest.mark.parametrize("learner", ["namespaces", "docker"], indirect=True)
def test_libraries_are_imported_ahead_from_the_second_run_and_the_jobs_own_code_never(learner):
    learner.write("own.py", STAMP + "import user_of_innocent")
    names = ("own", "editable", "user_of_innocent", "package.part")
    assert learner.ahead(*names) == []
    assert learner.ahead(*names) == ["user_of_innocent", "package.part"]


def test_the_lesson_serves_another_lab_and_other_arguments_but_not_another_script(learner):
    learner.ahead("innocent")
    with Runner() as learner.lab:
        assert learner.ahead("innocent", command="python job.py --epochs 2") == ["innocent"]
        learner.write("other.py", "import job")
        assert learner.ahead("innocent", command="python other.py") == []


def test_a_library_that_is_unsafe_to_fork_stays_cold_and_the_others_do_not(learner):
    unsafe = [f"unsafe_{name}" for name in UNSAFE if name not in ("thread", "seeder")]
    for _ in range(3):
        found = learner.ahead(*unsafe, "unsafe_thread", "unsafe_seeder", "innocent", "package")
    assert found == ["innocent", "package"]


def test_a_library_that_hangs_when_imported_ahead_stays_cold(learner):
    learner.ahead("sleeper", "innocent")
    assert learner.ahead("sleeper", "innocent") == ["innocent"]


def test_a_library_is_out_of_sight_and_has_done_nothing_until_it_is_imported(learner):
    body = """
    import json, warnings
    def state():
        filters = [each[1].pattern for each in warnings.filters if hasattr(each[1], "pattern")]
        return ["effects" in sys.modules, os.getenv("FROM_EFFECTS"), json.loads("1"), filters]
    print("first")
    before = state()
    if RANK == 0:
        import effects
        print("ahead", effects.AHEAD, file=sys.stderr)
    tell(before=before, after=state())
    barrier()
    """
    first, second = (learner.try_out(body, ranks_per_node=2).assert_clean() for _ in range(2))
    assert "ahead True" in second.log(0) and "a greeting" in second.log(0)
    assert second.log(0) == first.log(0).replace("ahead False", "ahead True")
    assert second.log(1) == first.log(1)


def test_a_patch_that_comes_before_the_import_is_the_one_that_the_library_gets(learner):
    body = """
    import json
    real, json.loads, json.dumps = json.dumps, lambda text: "mine", lambda value: "mine"
    import borrower, effects
    facts = dict(taken=borrower.dump(1), wrapped=json.loads("1"), argv=borrower.argv is sys.argv, ahead=borrower.AHEAD)
    json.dumps = real
    tell(**facts)
    """
    first, second = learner.tell(body), learner.tell(body)
    assert first == {"taken": "mine", "wrapped": ["patched", "mine"], "argv": True, "ahead": False}
    assert second == first | {"ahead": True}


def test_an_import_that_was_removed_is_missed_at_once(learner):
    for _ in range(2):
        learner.ahead("package.part")
    run = learner.try_out("import package\npackage.part")
    assert "has no attribute 'part'" in run.only("rank-failed").message


def test_a_removed_import_that_came_along_with_another_is_forgotten(learner):
    learner.ahead("package.part", "user_of_innocent")
    body = "import user_of_innocent\ntell(has_part='package.part' in sys.modules, ahead=user_of_innocent.AHEAD)"
    learner.tell(body)
    assert learner.tell(body) == {"has_part": False, "ahead": True}


def test_a_library_is_forgotten_when_the_job_ends_well_without_it(learner):
    learner.ahead("innocent", "package")
    learner.try_out("sys.exit(1)").only("rank-failed")
    assert learner.ahead("innocent") == ["innocent"]
    assert learner.ahead("innocent", "package") == ["innocent"]


def test_a_lesson_is_left_alone_if_a_library_comes_within_another(learner, cache):
    """A new lesson would cost all of its imports again."""
    body = "if RANK == 0: import user_of_innocent\nbarrier()\nif RANK == 1: import settings_reader as _\n"
    learner.try_out(body.replace("settings_reader", "innocent, settings_reader"), ranks_per_node=2).assert_clean()
    learner.try_out(body, ranks_per_node=2).assert_clean()
    (file,) = cache.iterdir()
    assert "innocent" in json.loads(file.read_text().splitlines()[1])["imports"]


READ = "import settings_reader as it\ntell(value=it.VALUE, ahead=it.AHEAD, other=sys.modules['innocent'].AHEAD)"


def test_a_variable_of_the_scenario_is_seen_by_the_import_and_not_stored(learner, cache):
    learner.tell(READ, env=["SETTING=first-value"])
    for value in ("first-value", "second-value"):
        assert learner.tell(READ, env=[f"SETTING={value}"]) == {"value": value, "ahead": True, "other": True}
    assert learner.tell(READ) == {"value": None, "ahead": True, "other": True}
    assert not any("-value" in file.read_text() for file in cache.iterdir())


def test_a_variable_that_the_script_sets_first_leaves_its_reader_cold(learner):
    for _ in range(2):
        facts = learner.tell(f"os.environ['SETTING'] = 'on'\n{READ}")
    assert facts == {"value": "on", "ahead": False, "other": True}


def test_an_edit_that_sets_a_variable_takes_effect_at_once(learner):
    learner.tell(READ)
    run = learner.try_out(edited := f"os.environ['SETTING'] = 'on'\n{READ}").assert_passed()
    assert run.facts(0) == {"value": "on", "ahead": False, "other": True}
    assert ["the job sets SETTING" in note.message for note in run.result.notes] == [True]
    assert learner.tell(edited) == run.facts(0)


def test_so_does_one_that_a_library_finds_by_its_prefix(learner):
    body = "import settings_scanner as it\ntell(found=it.FOUND, ahead=it.AHEAD)"
    learner.tell(body)
    assert learner.tell(body) == {"found": [], "ahead": True}
    run = learner.try_out(f"os.environ['SETTINGS_SCANNER_MODE'] = 'on'\n{body}")
    assert run.assert_passed().facts(0) == {"found": ["SETTINGS_SCANNER_MODE"], "ahead": False}


def test_a_library_that_cannot_be_imported_twice_is_no_failure_of_the_jobs(learner):
    learner.ahead("once_only")
    edited = "os.environ['SETTING'] = 'on'\nimport once_only"
    assert "run again" in learner.try_out(edited).unknown()
    learner.try_out(edited).assert_clean()


def test_a_file_that_an_import_looks_for_is_found(learner):
    body = "write(os.path.expanduser('~/.readerrc'))\nimport file_reader\ntell(found=file_reader.HAS_FILE)"
    assert [learner.try_out(body).assert_passed().facts(0) for _ in range(3)] == [{"found": True}] * 3


@pytest.mark.parametrize("folder", [".", "src", "vendor/site-packages"])
def test_a_new_module_of_the_jobs_wins_over_a_learned_one_and_over_a_missing_one(learner, folder):
    body = """
    sys.path[:0] = ["src", "vendor/site-packages"]
    import user_of_innocent, optional_user
    tell(mine=hasattr(user_of_innocent.innocent, "MINE"), extra=bool(optional_user.extra))
    """
    assert learner.tell(body) == {"mine": False, "extra": False}
    learner.write(f"{folder}/innocent.py", "MINE = True")
    learner.write(f"{folder}/extra.py", "")
    assert learner.try_out(body).assert_passed().facts(0) == {"mine": True, "extra": True}
    assert learner.tell(body) == {"mine": True, "extra": True}
    assert learner.ahead("slow") == ["slow"]


def test_a_traceback_through_an_import_is_as_from_a_cold_start(learner):
    learner.write("own.py", "import package.no_such_part")
    cold, *warm = (learner.try_out("import own", warm=each).log(0) for each in (False, True, True))
    assert warm == [cold, cold]


def test_a_damaged_or_unwritable_memory_is_harmless(learner, cache):
    learner.ahead("innocent")
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes().replace(b'"imports": {', b'"imports": {"a": 1, '))
    assert [learner.ahead("innocent") for _ in range(2)] == [[], ["innocent"]]
    shutil.rmtree(cache)
    cache.write_text("no folder")
    assert [learner.ahead("innocent") for _ in range(2)] == [[], []]


def test_few_lessons_are_kept_and_none_leaves_a_process_or_a_descriptor(learner):
    def footprint_after(*names):
        for name in names:
            learner.write(f"{name}.py", "import job")
            assert [learner.ahead(name + "_library", command=f"python {name}.py") for _ in range(2)][1]
        wait_until(lambda: len(set(family_of(os.getpid())) - others) <= most, 10)
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in set(family_of(os.getpid())) - others)

    # The keeper's two, one template, and a tutor and a pupil for each of four lessons.
    others, most = set(family_of(os.getpid())), 2 + 1 + 2 * 4
    with Runner() as learner.lab:
        assert footprint_after(*"abcd") == footprint_after(*"efa")


def test_learning_can_be_turned_off(learner, monkeypatch):
    learner.ahead("innocent")
    monkeypatch.setenv("DISTLAB_LEARN_IMPORTS", "off")
    assert learner.ahead("innocent") == []


REAL = """
executed = []
sys.addaudithook(lambda event, arguments: event == "exec" and executed.append(arguments[0].co_filename))
import {library}
early = {question}
import random, {job}
tell(ahead=not any("/{library}/" in each for each in executed), early=early)
tell(loaded=sorted(each for each in sys.modules if each.startswith({library!r})))
"""


@pytest.mark.parametrize(
    ("library", "job", "question"),
    [
        ("lightning", "lightning_job", "lightning.fabric.utilities.rank_zero_only.rank"),
        pytest.param(
            "transformers", "trainer", "transformers.utils.is_torch_cuda_available()", marks=pytest.mark.sweep
        ),
    ],
)
def test_real_libraries_are_learned_and_train_as_before(project, library, job, question):
    shutil.copy(JOBS / f"{job}.py", project.path)
    body = REAL.format(library=library, job=job, question=question) + "tell(next=random.random())"
    first, second = (project.torch_job(body).assert_passed() for _ in range(2))
    for rank in range(2):
        before, after = first.facts(rank), second.facts(rank)
        assert not before["ahead"] and after == before | {"ahead": True}
    assert [each.summary for each in second.result.checks] == [each.summary for each in first.result.checks]
