"""`until` on a cluster: whose line counts, who is waited for, and what is never cut."""

import pytest

TRAINING = """
    for step in range(10**9):
        barrier()
        if {prints}:
            print("step", step)
        time.sleep(0.01)
"""


def test_a_job_that_prints_on_one_rank_passes_and_the_verdict_quotes_the_line(project_on_each_runtime):
    run = project_on_each_runtime.job(TRAINING.format(prints="RANK == 0"), until="ep 3$").assert_clean()
    assert "ran until rank 0 printed 'step 3'" in run.result.check("run").summary


@pytest.mark.parametrize("prints", ["True", "RANK == 0"])
def test_a_slower_rank_still_does_what_comes_before_the_line(project, prints):
    body = f"""
        barrier()
        time.sleep(0.4 * RANK)
        write("out/model.pt")
        if {prints}:
            print("saved")
        while True:
            barrier()
            time.sleep(0.01)
    """
    project.job(body, until="saved", rank_zero_only="out").only("non-zero-writer", [1])


def test_a_save_that_is_under_way_is_not_cut(project):
    body = """
        barrier()
        with open(f"model{RANK}.pt", "w") as file:
            print("saving")
            for _ in range(5):
                time.sleep(0.1)
                file.write("x")
                file.flush()
        time.sleep(600)
    """
    run = project.job(body, until="saving").assert_clean()
    assert (run.folder.files / "node0/model0.pt").read_text() == "xxxxx"


def test_a_first_save_may_come_just_after_the_line(project):
    body = "barrier()\nprint('step 9')\ntime.sleep(0.2)\nRANK or write('out/model.pt')\ntime.sleep(600)"
    project.job(body, until="step 9", rank_zero_only="out").assert_clean()


def test_a_dump_that_the_job_had_yet_to_save_is_unknown(project):
    run = project.job(
        TRAINING.format(prints="True") + "    write('out/model.pt')", until="step 3", rank_zero_only="out"
    )
    assert "when `until` stopped the job" in run.unknown()
    assert run.result.check("rank_zero_only").reason_codes == ["not-reached"]


def test_a_rank_that_never_gets_there_is_no_pass(project):
    body = """
        barrier()
        if RANK == 1:
            time.sleep(601)
        print("step 5")
        time.sleep(600)
    """
    run = project.job(body, until="step 5", hang_after=1)
    assert f"rank 1 still ran at {project.line_of('601')}" in run.unknown()
    assert run.result.check("run").reason_codes == ["not-reached"]


@pytest.mark.parametrize("until", ["step 2", {"file": "done"}])
def test_another_jobs_line_or_file_stops_nothing(project, until):
    project.write("first.py", "print('step 2')\nopen('done', 'w').write('x')")
    project.write("second.py", "import time\ntime.sleep(0.7)\nraise ValueError")
    job = {"launcher": "env", "nodes": ["node0"]}
    jobs = {
        "first": {**job, "command": "python first.py"},
        "second": {**job, "command": "python second.py", "after": "first", "until": until},
    }
    assert project.run({"jobs": jobs}).only("rank-failed").job == "second"


@pytest.mark.sweep
def test_a_silent_rank_that_waits_in_a_collective_has_got_as_far(project):
    body = """
        dist.init_process_group("gloo")
        if RANK == 0:
            print("evaluating")
            time.sleep(600)
        dist.barrier()
    """
    project.torch_job(body, until="evaluating").assert_clean()


@pytest.mark.sweep
def test_a_silent_rank_that_sleeps_at_the_same_line_has_got_as_far(project_on_each_runtime):
    project_on_each_runtime.job("barrier()\nRANK or print('up')\ntime.sleep(600)", until="up").assert_clean()
