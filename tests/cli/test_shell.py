import re
import shlex
import signal

import pytest

FAILS_ON_NODE1 = """
    write("evidence.txt", f"left by rank {RANK}")
    barrier()
    assert RANK == 0
"""


def test_a_shell_on_a_new_cluster_is_a_real_terminal(cli_on_each_runtime):
    cli = cli_on_each_runtime
    cli.job("raise SystemExit('no job may start')", cluster={"nodes": 3, "shared": ["data"]})
    terminal = cli.in_terminal("shell", ".", "--node", "node2")
    terminal.expect(r"node2:.*my project")
    terminal.ask("echo $(hostname) $NODE_RANK $MASTER_ADDR $(stty size)", "node2 2 node0 30 100")
    terminal.setwinsize(40, 120)
    terminal.ask("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo re$((1+1))sized", "re2sized")
    terminal.ask("python -c 'import time; print(6 * 7, flush=True); time.sleep(999)'", "42")
    terminal.send("\x03")
    terminal.expect("KeyboardInterrupt")
    terminal.ask("echo for-all > data/note; rm job.py; echo do$((1+1))ne", "do2ne")
    assert cli("shell", "node0", "--", "cat", "data/note", "job.py").startswith("for-all\nimport")
    terminal.send("exit 5\r")
    assert terminal.exit_status() == 5
    assert terminal.getecho()
    assert sorted(path.name for path in cli.path.iterdir()) == ["job.py", "peers.py", "scenario.yaml"]
    assert cli.scratch_folders() == []


def test_pipes_carry_bytes_unchanged_and_end(cli):
    text = "".join(f"line {number}\x03\n" for number in range(50_000))
    assert (
        cli("shell", "--node", "1", "--", "sh", "-c", "hostname; cat; exit 7", input=text, status=7) == f"node1\n{text}"
    )
    assert "there is no node2; the cluster has node0 to node1" in cli("shell", "--node", "2", status=2)


def test_keep_holds_a_failed_cluster(cli_on_each_runtime):
    cli = cli_on_each_runtime
    cli.job(FAILS_ON_NODE1)
    held = cli.in_terminal("run", "--keep", "--out", "the run")
    held.expect("rank-failed")
    held.expect(r"distlab (shell .*node1)\r\n")
    other = cli.in_terminal(*shlex.split(held.match[1]))
    other.ask("cat evidence.txt", "left by rank 1")
    assert cli("shell", "scenario.yaml", "--node", "node0", "--", "cat", "evidence.txt") == "left by rank 0"
    held.ask("", r"node1:.*\$ ")
    held.ask("exit", "still held")
    held.sendintr()
    assert held.exit_status() == 1
    other.expect("the cluster has gone")
    assert other.exit_status() == 3
    assert cli.result("the run")["interrupted"] is False
    assert cli.scratch_folders() == []


def test_keep_holds_the_first_failure_of_several_runs_and_no_pass(cli):
    cli.job("barrier(); assert WORLD != 2", matrix={"cluster.nodes": [1, 2, 3]})
    run = cli.start("run", "--keep", "--out", "run")
    assert "distlab shell run/cells/nodes-2 --node" in cli.read_until(run, "Ctrl-C removes")
    run.send_signal(signal.SIGTERM)
    assert "1 of the 3 runs never started" in run.stdout.read()
    assert run.wait() == 1


@pytest.mark.needs("debuggers")
def test_no_watch_lets_strace_and_gdb_attach(cli_on_each_runtime):
    cli = cli_on_each_runtime
    cli.job(
        """
        write("pid", str(os.getpid()))
        barrier()
        print("waiting")
        while RANK == 1 and not os.path.exists("go"):
            time.sleep(0.05)
        barrier()
        """
    )
    run = cli.start("run", "--no-watch", "--out", "run")
    cli.read_until(run, r"rank 1 \| waiting")
    script = (
        "timeout 60 strace -p $(cat pid) 2>&1 | grep -m1 '\"go\"'; gdb -nx --readnever -batch -p $(cat pid) -ex 'p 6*7'"
    )
    output = cli("shell", "run", "--node", "node1", "--", "sh", "-c", f"{script}; touch go")
    assert re.search(r'stat\w*\(.*"go".*\$1 = 42.*detached', output, re.DOTALL), output
    assert run.wait() == 3
    verdicts = {check["name"]: check["verdict"] for check in cli.result("run")["checks"]}
    assert (verdicts["files"], verdicts["ports"]) == ("unknown", "unknown")
    assert "(shell)" not in (cli.path / "run/history.jsonl").read_text()


@pytest.mark.sweep
def test_a_runs_clock_stops_while_a_shell_is_open(cli):
    cli.job(
        """
        barrier()
        print("waiting")
        while RANK == 0 and not os.path.exists("go"):
            time.sleep(0.05)
        """
    )
    run = cli.start("run", "--timeout", "15")
    cli.read_until(run, "waiting")
    cli("shell", "--", "sh", "-c", "sleep 15; touch go")
    assert run.wait() == 0, run.stdout.read()
