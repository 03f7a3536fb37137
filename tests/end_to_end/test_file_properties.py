"""Generated programs of files and barriers, whose right verdict is known from how they were made."""

import random
import textwrap

import pytest
from support.jobs import Project

WRITES = (
    "write(PATH)",
    "write(PATH + '.tmp'); os.replace(PATH + '.tmp', PATH)",
    "subprocess.run(['cp', 'job.py', PATH], check=True)",
    "write(PATH.replace('out/', 'alias/'))",
)
READS = ("open(PATH).read()", "open(PATH.replace('out/', 'alias/')).read()", "open(os.path.abspath(PATH), 'rb').read()")
BUGS = (None, "write-conflict", "read-race")
RANKS = 3


def on(rank, code, path):
    return f"if RANK == {rank}: {code.replace('PATH', repr(path))}"


def correct_round(choose, path):
    """One rank writes, some read and one cleans up, with a barrier between each."""
    lines = [on(choose.randrange(RANKS), choose.choice(WRITES), path), "barrier()"]
    lines += [on(rank, choose.choice(READS), path) for rank in choose.sample(range(RANKS), choose.randint(1, RANKS))]
    return [
        *lines,
        "barrier()",
        *[on(choose.randrange(RANKS), "os.remove(PATH)", path), "barrier()"] * choose.randrange(2),
    ]


def buggy_round(choose, bug):
    one, other = choose.sample(range(RANKS), 2)
    if bug == "write-conflict":
        writes = [on(rank, choose.choice(WRITES[::2]), "out/bug") for rank in (one, other)]
        return [*writes, "barrier()"], sorted((one, other))
    # A pipe makes the reader come first, and the lab does not count it as order.
    read = on(other, f"{choose.choice(READS)}; os.mkfifo('out/pipe')", "out/bug")
    wait = f"while RANK == {one} and not os.access('out/pipe', os.F_OK): time.sleep(0.005)"
    return [read, wait, on(one, choose.choice(WRITES), "out/bug"), "barrier()"], [other]


def run(project, lines):
    project.write("out/bug", "the caller's")
    (project.path / "alias").symlink_to("out")
    return project.job("barrier()\n" + "\n".join(lines), nodes=RANKS, shared=["out"])


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.sweep] * (seed >= 12)) for seed in range(150)])
def test_the_lab_agrees_with_the_construction(project, seed):
    choose, bug = random.Random(seed), BUGS[seed % len(BUGS)]
    rounds = [correct_round(choose, f"out/{choose.choice('ab')}") for _ in range(choose.randint(2, 6))]
    if bug:
        lines, culprits = buggy_round(choose, bug)
        rounds.insert(choose.randint(0, len(rounds)), lines)
    result = run(project, [line for lines in rounds for line in lines])
    assert result.only(bug, culprits).path == "out/bug" if bug else result.assert_clean()


@pytest.mark.parametrize("times", [50, pytest.param(1000, marks=pytest.mark.sweep)])
def test_repeating_correct_rounds_changes_nothing(project, times):
    lines = [on(0, WRITES[1], "out/a"), "barrier()", on(1, READS[0], "out/a"), "barrier()"]
    lines += ["with filelock.FileLock('out/guard', poll_interval=0.001): write('out/b')"]
    body = textwrap.indent("\n".join(lines), "    ")
    run(project, ["import filelock", f"for _ in range({times}):", body]).assert_clean()


@pytest.mark.parametrize("name", ["events", "not found", "cuda-network.lock", "[a]*", "2026-03-01_10-15-00"])
def test_renaming_the_project_changes_nothing(shared_lab, tmp_path, name):
    (tmp_path / name).mkdir()
    choose = random.Random(0)
    lines, culprits = buggy_round(choose, "read-race")
    project = Project(shared_lab, tmp_path / name, "namespaces")
    result = run(project, [*correct_round(choose, "out/a"), *lines])
    assert (result.only("read-race", culprits).path, result.result.notes) == ("out/bug", [])
