"""The torchrun launcher. Its ranks meet over plain sockets, and torchrun itself is forked warm."""

import pytest
from distlab.protocol.events import Listened

TELL = """
    barrier()
    tell(node=NODE, argv=sys.argv[1:], **os.environ)
"""
# Attempts are counted in a shared folder, since each torchrun counts only the restarts that it caused.
FAILS_AT_FIRST = """
    attempt = len([name for name in os.listdir("marks") if name.startswith(f"{{RANK}}.")])
    write(f"marks/{{RANK}}.{{attempt}}")
    barrier()
    print("attempt", attempt)
    if attempt < {failures}:
        assert RANK != 1, "bad luck"
        time.sleep(600)
    if RANK == attempt % 2:
        write("marks/result")
"""


def run(project, body, options=None, **more):
    settings = {"jobs.main.options": options or {}}
    return project.job(body, launcher="torchrun", warm=True, set=settings, **{"timeout": 300, **more})


def places(finished, ranks):
    return [(finished.facts(rank)["node"], finished.facts(rank)["LOCAL_RANK"]) for rank in range(ranks)]


def test_ranks_get_torchruns_variables_and_their_own_arguments(project):
    command = ["python", "job.py", "--nnodes", "two words", "$LOCAL_RANK"]
    finished = run(project, TELL, ranks_per_node=[2, 1], command=command).assert_clean()
    assert places(finished, 3) == [("node0", "0"), ("node0", "1"), ("node1", "0")]
    facts = finished.facts(1)
    assert facts["argv"] == ["--nnodes", "two words", "1"]
    assert (facts["MASTER_ADDR"], facts["MASTER_PORT"], facts["WORLD_SIZE"]) == ("node0", "29500", "3")
    assert finished.facts(2)["GROUP_RANK"] == "1" and "NODE_RANK" not in facts


def test_options_are_torchruns_flags_however_they_are_spelled(project):
    finished = run(project, TELL, {"--role": "trainer", "master_port": 29600, "rdzv-id": "mine"}).assert_clean()
    facts = finished.facts(1)
    assert (facts["ROLE_NAME"], facts["MASTER_PORT"], facts["TORCHELASTIC_RUN_ID"]) == ("trainer", "29600", "mine")


@pytest.mark.parametrize(("command", "options"), [("job.py 1", {}), ("job 1", {"module": True})])
def test_a_script_or_a_module_needs_no_python_before_it(project, command, options):
    assert run(project, TELL, options, command=command).assert_clean().facts(1)["argv"] == ["1"]


def test_options_copied_from_a_command_line_may_name_the_usual_variables(project):
    options = {"nnodes": "$NNODES", "node_rank": "${NODE_RANK}", "rdzv_endpoint": "$MASTER_ADDR:$PORT"}
    facts = run(project, TELL, options, env={"PORT": "29700"}).assert_clean().facts(1)
    assert (facts["MASTER_ADDR"], facts["MASTER_PORT"], facts["GROUP_RANK"]) == ("node0", "29700", "1")


def test_a_job_that_torchrun_ran_on_one_node_has_tested_nothing(project):
    options = {"nnodes": "1:2", "rdzv-conf": {"last_call_timeout": 1}}
    alone = run(project, TELL, options, ranks_per_node=2, condition="late-node: {seconds: 200}")
    assert "node0 alone" in alone.unknown()


def test_a_flag_that_torchrun_does_not_know_is_named(project):
    finding = run(project, TELL, {"max-restart-count": 1}).only("rank-failed", [])
    assert "max-restart-count" in " ".join([finding.message, *finding.evidence])


def test_a_flag_that_would_take_the_ranks_output_away_leaves_it_in_their_logs(project):
    finished = run(project, TELL, {"redirects": 3, "log-dir": "/tmp/logs"}).assert_clean()
    assert places(finished, 2) == [("node0", "0"), ("node1", "0")]


@pytest.mark.parametrize(
    ("conditions", "nodes"),
    [
        ([], ["node0", "node1"]),
        (["shuffled-ranks", "no-dns", "loopback-hostname"], ["node1", "node0"]),
        *(
            pytest.param([each], ["node1", "node0"][:: 1 if each == "shuffled-ranks" else -1], marks=pytest.mark.sweep)
            for each in ("shuffled-ranks", "no-dns", "loopback-hostname", "second-nic")
        ),
    ],
)
def test_the_c10d_rendezvous_meets_on_node0_and_places_rank_zero_as_planned(project, conditions, nodes):
    body = TELL.replace("barrier()", "")
    finished = run(project, body, {"rdzv-backend": "c10d"}, conditions=conditions, independent=True).assert_clean()
    assert [node for node, _ in places(finished, 2)] == nodes
    assert [each.node for each in finished.events(Listened) if each.port == 29500] == ["node0"]


def test_the_single_process_run_drops_the_options_that_name_other_nodes(project):
    options = {"nnodes": 2, "rdzv-backend": "c10d", "rdzv-endpoint": "node1:29700"}
    checks = {"metrics": [{"published": {"output": r"loss (\S+)"}, "equals": "single_process"}]}
    run(project, "barrier(); print('loss 1.5')", options, checks=checks).assert_clean()


def test_each_restart_is_an_attempt_and_a_note(project):
    finished = run(project, FAILS_AT_FIRST.format(failures=1), {"max-restarts": 2}, shared=["marks"]).assert_passed()
    (note,) = finished.result.notes
    assert note.kind == "restart" and "rank 1" in note.message and project.line_of("bad luck") in note.message
    history = finished.folder.read_history()
    assert [len(history.ranks_of("main", attempt)) for attempt in range(3)] == [2, 2, 0]
    assert "attempt 0" in finished.log(0) and "attempt 1" in finished.log(0)


def test_a_job_that_spends_its_restarts_fails_by_its_last_attempt(project):
    failed = run(project, FAILS_AT_FIRST.format(failures=9), {"max-restarts": 1}, shared=["marks"])
    assert failed.only("rank-failed", [1]).source == project.line_of("bad luck")
    assert [note.kind for note in failed.result.notes] == ["restart"]


def test_without_restarts_a_failure_ends_the_job_though_the_other_torchrun_would_wait(project):
    failed = run(project, FAILS_AT_FIRST.format(failures=1), shared=["marks"])
    failed.only("rank-failed", [1])
    assert failed.result.notes == []


def test_a_taken_master_port_is_the_launchers_failure(project):
    finding = run(project, TELL, condition="busy-ports").only("port-in-use", [])
    assert (finding.port, finding.nodes) == (29500, ["node0"])


def test_standalone_on_two_nodes_makes_two_worlds(project):
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        write(f"marks/{NODE}")
        while len(os.listdir("marks")) < 2:
            time.sleep(0.02)
    """
    finding = run(project, body, {"standalone": True}, shared=["marks"]).only("world-mismatch", [0])
    assert finding.nodes == ["node0", "node1"]
