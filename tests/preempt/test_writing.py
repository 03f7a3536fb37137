"""The trigger `writing`."""

import textwrap

import pytest
from distlab.protocol.events import SaveHeld

SAVES = """
def sizes():
    return {{name: os.path.getsize(f"ck/{{name}}") for name in os.listdir("ck") if os.path.isfile(f"ck/{{name}}")}}
barrier()
if sys.argv[1:]:
    sys.exit(tell(**sizes()))
for size in (100, 200, 300):
    if RANK == 0:
        {save}
    barrier()
tell(**sizes())
"""
IN_PLACE = "write('ck/last', 'x' * size)"
BY_RENAME = "write('ck/tmp', 'x' * size); os.replace('ck/tmp', 'ck/last')"
FROM_ANOTHER_DISK = "write('/tmp/new', 'x' * size); __import__('shutil').move('/tmp/new', 'ck/last')"


def left_by(project, save, fault=None, **when):
    fault = fault or {"preempt": {"signal": "KILL", "command": "python job.py look"}}
    faults = [fault | {"when": {"writing": "ck/last", "count": 2} | when}]
    return project.job(SAVES.format(save=save), shared="ck", faults=faults).assert_clean().facts(1)


@pytest.mark.parametrize(
    ("save", "when", "sizes"),
    [
        (IN_PLACE, {"part": 0}, {"last": 100}),
        (IN_PLACE, {"part": 0.25, "count": 3}, {"last": 75}),
        (IN_PLACE, {"part": 1}, {"last": 200}),
        (BY_RENAME, {"part": 0}, {"last": 100, "tmp": 200}),
        (BY_RENAME, {}, {"last": 100, "tmp": 100}),
        (BY_RENAME, {"part": 1}, {"last": 200}),
        (FROM_ANOTHER_DISK, {"part": 0}, {"last": 100}),
        (FROM_ANOTHER_DISK, {"count": 3}, {"last": 150}),
        (BY_RENAME, {"writing": "ck", "count": 3}, {"last": 200, "tmp": 150}),
        (
            "write('ck/tmp', 'x' * size); write('ck/a'); os.replace('ck/tmp', 'ck/last')",
            {},
            {"last": 100, "tmp": 200, "a": 4},
        ),
        ("os.system(f'head -c {size} /dev/zero > ck/last')", {"count": 3}, {"last": 150}),
        ("write('ck/last', 'x' * size); write('ck/last', 'x', 'a')", {"count": 3}, {"last": 150}),
    ],
)
def test_the_disk_is_as_a_kill_at_that_moment_leaves_it(project, save, when, sizes):
    assert left_by(project, save, **when) == sizes


def test_half_is_the_default_and_a_signal_with_no_handler_leaves_it_so(project_on_each_runtime):
    fault = {"preempt": {"command": "python job.py look"}}
    assert left_by(project_on_each_runtime, IN_PLACE, fault, count=3) == {"last": 150}


def test_a_process_that_lives_on_finishes_its_file(project):
    assert left_by(project, IN_PLACE, {"delay": {"ms": 1}}, count=3) == {"last": 300}


def test_a_folder_that_is_renamed_is_one_save(project):
    save = "write('ck/new/a'); write('ck/new/b'); os.rename('ck/new', f'ck/step{size}'); write('ck/count', 'x' * size)"
    assert left_by(project, save, writing="ck/step*/*", part=0) == {"count": 100}


def test_a_file_that_is_made_empty_and_then_opened_is_one_save(project):
    save = "import tempfile; fd, name = tempfile.mkstemp(dir='ck'); os.close(fd); write(name, 'x' * size); "
    assert sorted(left_by(project, save + "os.replace(name, 'ck/last')", writing="ck", count=3).values()) == [150, 200]


def test_a_paused_rank_keeps_its_file_unfinished(project):
    body = """
    barrier()
    if RANK == 0:
        write("ck/last", "x" * 100)
    else:
        while not os.path.exists("ck/last") or os.path.getsize("ck/last") != 50:
            time.sleep(0.01)
    barrier()
    tell(size=os.path.getsize("ck/last"))
    """
    fault = {"pause": {"rank": 0}, "when": {"writing": "ck/last"}, "for": 0.5}
    assert project.job(body, shared="ck", faults=[fault], hang_after=1, skip=["files"]).facts(1) == {"size": 100}


def test_a_slower_rank_gets_as_far_as_it_can(project):
    body = """
    barrier()
    for size in (100, 200, 300):
        time.sleep(0.3 * RANK)
        write(f"ck/shard{RANK}", "x" * size)
        barrier()
    """
    for rank, sizes in ((None, [100, 100]), (0, [100, 200])):
        run = project.job(body, shared="ck", until={"writing": "ck/shard*", "count": 2, "rank": rank}).assert_clean()
        assert [(run.folder.files / f"shared/ck/shard{each}").stat().st_size for each in (0, 1)] == sizes
        assert "was saving ck/shard" in run.result.check("run").summary


def test_a_save_that_never_comes_tests_nothing(project):
    faults = [{"preempt": None, "when": {"writing": "ck/last", "count": 4}}]
    assert "saves ck/last 4 times" in project.job(SAVES.format(save=IN_PLACE), shared="ck", faults=faults).unknown()


@pytest.mark.parametrize(
    ("save", "pattern"),
    [
        ("RANK or torch.save(state, 'ck/model')", "ck/model"),
        ("from safetensors.torch import save_file; RANK or save_file(state, 'ck/model')", "ck/model"),
        pytest.param(
            "import torch.distributed.checkpoint as dcp; dcp.save(state, checkpoint_id='ck')",
            "ck/*.distcp",
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["torch", "safetensors", "dcp"],
)
def test_libraries_that_write_in_native_code(project, save, pattern):
    body = """
    dist.init_process_group("gloo")
    state = {"a": torch.rand(1000), "b": torch.rand(1000)}
    """
    body = f"{textwrap.dedent(body)}{save}\ndist.barrier()"
    run = project.torch_job(body, shared="ck", until={"writing": pattern}).assert_passed()
    for held in run.events(SaveHeld):
        file = run.folder.files / "shared" / (held.origin or held.path).removeprefix(f"{project.path}/")
        assert file.stat().st_size == held.written == held.size // 2 > 1000
    assert run.events(SaveHeld)
