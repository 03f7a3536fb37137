"""`ssh` between nodes, and the launcher `head`."""

import re

import pytest
from support.images import python_image
from support.jobs import PEERS, PLAIN
from support.needs import program

# Each rank of a job of two nodes, started as a hand-written launch script does.
WORLD = "WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=node0"
BOTH = f'ssh node1 "cd $PWD; RANK=1 {WORLD} python job.py" &\nRANK=0 {WORLD} python job.py || exit\nwait $!'


def script(project, text, body=None, **options):
    project.write("launch.sh", text)
    project.write("peers.py", PEERS)
    project.write("job.py", PLAIN + (body or ""))
    return project.run(
        **{"command": "bash launch.sh", "launcher": "head", "timeout": 30, "independent": not body, **options}
    )


def printed(run):
    return (run.folder.logs / "main.launcher.node0.log").read_text().splitlines()


def test_it_carries_streams_and_status_and_starts_at_home_without_the_callers_variables(project_on_each_runtime):
    text = """
        export EXPORTED=1
        cat $HOSTFILE
        ssh -x -oBatchMode=yes -o 'StrictHostKeyChecking no' -p22 -l me -i key me@node1 -T hostname
        ssh node1 'test "$PWD" = "$HOME" && echo "[$EXPORTED$GIVEN]"'
        ssh node1 echo 'a   b' '"c   d"' '|' tr a-d A-D
        ssh node1 'echo out; echo error >&2; exit 3' >out 2>error; echo $? $(cat out error)
        head -c 3000000 /dev/urandom >bytes; ssh node1 cat <bytes | cmp - bytes && echo same
        echo 'echo $((6 * 7))' | ssh node1
        echo kept | { ssh -n node1 cat; cat; }
        ssh node1 ssh $DISTLAB_NODE_ADDRESS hostname
        ssh node1 'kill -9 $$'; echo $?
        ssh node9 true 2>&1 | cut -d: -f2; echo ${PIPESTATUS[0]}
        ssh -Z node1 true 2>&1; echo $?
    """
    run = script(project_on_each_runtime, text, env=["GIVEN=1"], ranks_per_node=2).assert_clean()
    assert printed(run) == [
        *("node0 slots=2", "node1 slots=2", "node1", "[]", "A B C   D", "3 out error", "same", "42", "kept"),
        *("node0", "255", " Could not resolve hostname node9", "255", "unknown option -- Z", "255"),
    ]


def test_an_image_needs_no_ssh_of_its_own(project):
    project.runtime = "docker"
    run = script(project, BOTH, "barrier(); print(NODE)", image=python_image(), command="sh launch.sh").assert_clean()
    assert run.log(1) == "node1\n"


def test_every_launchers_jobs_have_it(project):
    run = project.job("tell(peer=subprocess.getoutput(f'ssh node{1 - RANK} hostname')); barrier()").assert_clean()
    assert [run.facts(rank)["peer"] for rank in (0, 1)] == ["node1", "node0"]


@pytest.mark.needs("pdsh")
def test_pdsh_gets_the_launcher_head(project_on_each_runtime):
    run = project_on_each_runtime.run(command="pdsh -S -w node[0-1] hostname", independent=True).assert_clean()
    assert sorted(printed(run)) == ["node0: node0", "node1: node1"]


@pytest.mark.needs("sshd")
def test_scp_copies_through_it(project):
    run = script(project, "echo text >file; scp -q file node1:/tmp/copy; ssh node1 cat /tmp/copy; ls /tmp/copy")
    assert printed(run)[0] == "text" and "No such file" in printed(run)[1]


@pytest.mark.needs("sshd")
@pytest.mark.parametrize("watched", [True, False])
def test_a_job_with_a_daemon_of_its_own_gets_the_real_ssh(project, watched):
    """This daemon lets nobody in, where the lab's ssh would."""
    text = f"""
        set -e
        [ $NODE_RANK = 1 ] || {{ until [ -e keys/ready ]; do sleep 0.05; done; trap 'touch keys/done' EXIT
            ssh -F none -i keys/key -o StrictHostKeyChecking=no -p 2222 node1 true 2>&1 | tail -1; exit; }}
        ssh-keygen -q -t ed25519 -N '' -f keys/key
        echo sshd:x:99:99::/:/bin/false >>/etc/passwd || true
        mkdir -p /run/sshd || true
        {program("sshd")} -D -e -f /dev/null -p 2222 -h $PWD/keys/key -o PidFile=none &
        until (: </dev/tcp/node1/2222) 2>/dev/null; do kill -0 $!; sleep 0.05; done
        touch keys/ready; until [ -e keys/done ]; do sleep 0.05; done; kill $!
    """
    run = script(project, text, launcher="per-node", shared=["keys"], watched=watched)
    assert re.search(r"Permission denied|Connection (closed|reset) by", run.log(0)), run


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ({"kill": {"node": "node1"}}, "No route to host"),
        ({"partition": [["node0"], ["node1"]]}, "Connection timed out"),
    ],
    ids=["dead", "cut-off"],
)
def test_a_host_that_is_dead_or_cut_off_gives_255(project, fault, error):
    text = """
        ssh node1 'echo up; sleep 60' &
        while timeout 1 ssh node1 true 2>/dev/null; do sleep 0.05; done
        ssh -o ConnectTimeout=1 node1 true; echo status $?
        exit 9
    """
    run = script(project, text, set={"faults": [fault | {"when": {"output": "up"}}]})
    assert printed(run)[-2:] == [f"ssh: connect to host node1 port 22: {error}", "status 255"], run
    assert ("Connection to node1 closed by remote host." in printed(run)) == ("kill" in fault)


def test_a_session_waits_out_a_partition_and_a_late_node(project):
    fault = {"partition": [["node0"], ["node1"]], "when": {"output": "up"}, "heal_after": 1.5}
    text = "ssh node1 'echo up; sleep 0.5; date +%s.%N'; date +%s.%N"
    run = script(project, text, set={"faults": [fault]}, condition="late-node: {seconds: 0.5}").assert_passed()
    sent, received = map(float, printed(run)[1:])
    assert received - sent > 0.5


def test_python_programs_behind_it_are_ranks_with_their_own_logs(project):
    run = script(
        project, BOTH, "barrier(); print('I am', RANK); open('model.pt', 'w').close()", rank_zero_only=["model.pt"]
    )
    assert run.only("non-zero-writer", [1]).source == "job.py:2"
    assert [run.log(rank) for rank in (0, 1)] == ["I am 0\n", "I am 1\n"]
    assert printed(run) == ["I am 1"]


def test_a_script_may_end_before_its_ranks_do_and_their_failure_counts(project):
    text = f"""for rank in 0 1; do
        ssh node$rank "cd $PWD; RANK=$rank {WORLD} nohup python job.py >log 2>&1 </dev/null &"
    done"""
    run = script(project, text, "barrier(); time.sleep(0.5); 1 / (1 - RANK)")
    assert "ZeroDivisionError" in run.only("rank-failed", [1]).message


def test_a_question_about_a_node_may_be_answered_with_no(project):
    questions = "ssh node1 test -d data; ssh node1 python -c 'import absent' 2>&1 | tail -1\n"
    script(project, questions + BOTH, "barrier()").assert_clean()


def test_a_rank_that_starts_after_the_others_have_ended_is_awaited(project):
    text = f"""for rank in 0 1; do
        ssh -n node$rank "cd $PWD; (sleep $rank; RANK=$rank {WORLD} python job.py) >log 2>&1 &"
    done"""
    script(project, text, "1 / (1 - int(os.environ['RANK']))", independent=True).only("rank-failed", [1])


@pytest.mark.parametrize("call", ["ssh node1 'cd absent && python job.py'", "ssh node2 python job.py"])
def test_a_script_that_takes_no_notice_of_a_failed_start_is_no_pass(project, call):
    reason = script(project, f"{call} &\nRANK=0 python -m this\nwait").unknown()
    assert "1 of the 2 ranks" in reason and f"`{call}` had exited" in reason


def test_other_python_programs_on_the_ranks_nodes_are_no_ranks(project):
    project.write("has_cache.py", "raise SystemExit(1)")
    text = f"""ssh node1 python $PWD/has_cache.py || echo cold
        {BOTH}
        ssh node1 'nohup python -m http.server 6006 >/dev/null 2>&1 &'
        sleep 0.5"""
    script(project, text, "barrier()", set={"checks.ports": False}).assert_passed()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("ssh gpu01 true", "calls ssh for gpu01"),
        ("ssh node1 'source /opt/absent/etc/profile.d/conda.sh && python job.py'", "activates an environment"),
    ],
)
def test_what_only_the_jobs_own_cluster_has_is_the_labs_gap(project, text, reason):
    assert reason in script(project, text).unknown()


def test_forwarding_is_the_labs_gap(project):
    assert "forwarding with -L" in script(project, "ssh -L 80:localhost:80 node1 true").unknown()


@pytest.mark.parametrize(
    "use",
    [
        "os.environ['DATA_DIR']",
        "int(os.getenv('DATA_DIR'))",
        "if not os.environ.get('DATA_DIR'): sys.exit('no data')",
        "os.listdir(os.environ.get('DATA_DIR', '/absent'))",
    ],
)
def test_a_rank_that_fails_for_a_variable_which_stayed_behind(project, use):
    (project.path / "7").mkdir()
    finding = script(project, f"export DATA_DIR=7\n{BOTH}", f"barrier()\n{use}").only("unforwarded-variable", [1])
    assert "DATA_DIR at job.py:3, which was set on node0" in finding.message and "DATA_DIR=$DATA_DIR" in finding.fix


def test_a_remote_shell_that_fails_for_such_a_variable(project):
    run = script(project, "export DATA_DIR=data; ssh node1 'set -u; ls $DATA_DIR'")
    assert "DATA_DIR" in run.only("unforwarded-variable").message


def test_a_rank_that_goes_on_without_it_is_a_note(project):
    run = script(project, BOTH, "os.environ.get('RATE', 1); barrier()", env=["RATE=2", "UNUSED=1"]).assert_passed()
    (note,) = run.result.notes
    assert (note.kind, note.ranks) == ("unforwarded-variable", [1]) and "RATE at job.py:2" in note.message


def test_it_is_not_blamed_for_another_failure_nor_when_it_was_passed_on(project):
    body = "os.environ.get('RATE'); barrier()\n[][RANK] if RANK else barrier()"
    script(project, BOTH, body, env=["RATE=2"]).only("rank-failed", [1])
    passed_on = BOTH.replace("RANK=1", "RATE=$RATE RANK=1")
    script(project, passed_on, "os.environ['RATE']; barrier()", env=["RATE=2"]).assert_clean()
    script(project, BOTH, "barrier()\nos.environ['NOWHERE'] if RANK else barrier()").only("rank-failed", [1])
