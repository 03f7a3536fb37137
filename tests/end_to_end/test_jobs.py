"""Several jobs in one scenario, and the launchers that need no library."""

import json

import pytest
from support.jobs import PEERS

SERVER = """
import socket
server = socket.create_server(("", {port}))
print("serving on", server.getsockname()[1])
while True:
    server.accept()[0].sendall(b"hello")
"""
CLIENT = "import socket, sys; assert socket.create_connection(('node0', int(sys.argv[1]))).recv(5) == b'hello'"


def server_and_clients(project, port, ready, argument):
    project.write("server.py", SERVER.format(port=port))
    project.write("client.py", CLIENT)
    server = {"command": "python server.py", "nodes": ["node0"], "background": True, "ready": ready}
    clients = {"launcher": "env", "command": f"python client.py {argument}", "after": "server"}
    return project.run({"jobs": {"server": server, "clients": clients}, "timeout": 60})


def test_a_job_waits_for_a_servers_port(project):
    server_and_clients(project, 9000, {"port": 9000}, 9000).assert_clean()


def test_a_named_group_of_the_ready_line_reaches_later_commands(project):
    server_and_clients(project, 0, {"output": r"serving on (?P<PORT>\d+)"}, "$PORT").assert_clean()


def test_a_server_that_dies_is_the_cause_and_its_clients_never_start(project):
    finding = server_and_clients(project, -1, {"port": 9000}, 9000).only("rank-failed", [0])
    assert finding.job == "server" and "the job clients never started" in finding.consequences


def test_a_word_of_a_list_is_not_split_and_no_shell_reads_it(project):
    command = ["python", "-c", "import json, sys; print('FACTS', json.dumps({'argv': sys.argv[1:]}))"]
    run = project.run(command=[*command, "a b; `c` *", "rank$RANK", "${WORLD_SIZE}x"], launcher="env", independent=True)
    assert run.assert_clean().facts(1) == {"argv": ["a b; `c` *", "rank1", "2x"]}


def test_per_node_runs_the_command_once_on_each_node(project):
    names = ["NODE_RANK", "NNODES", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT", "RANK"]
    project.write("job.py", f"import json, os; print('FACTS', json.dumps({{n: os.getenv(n) for n in {names}}}))")
    job = {"launcher": "per-node", "command": "python job.py", "ranks_per_node": [2, 3], "independent": True}
    run = project.run({"jobs": {"main": job}}).assert_clean()
    assert list(run.facts(2).values()) == ["1", "2", "3", "node0", "29500", None]


def test_a_matrix_has_a_folder_for_each_cell_and_its_worst_verdict(project):
    project.write("peers.py", PEERS)
    project.write("job.py", "from peers import *\nLOCAL_RANK or write('model.pt')\nbarrier()")
    jobs = {"main": {"launcher": "env", "command": "python job.py", "ranks_per_node": 2}}
    run = project.run({"jobs": jobs, "checks": {"rank_zero_only": ["*.pt"]}, "matrix": {"cluster.nodes": [1, 2]}})
    stored = json.loads((run.folder.path / "result.json").read_text())
    assert (stored["verdict"], [cell["verdict"] for cell in stored["cells"]]) == ("fail", ["pass", "fail"])
    for cell in run.folder.cells.iterdir():
        names = {"result.json", "scenario.yaml", "history.jsonl", "logs", "files", "report.html"}
        assert {path.name for path in cell.iterdir()} == names


@pytest.mark.parametrize("start", ["cold", "warm"])
def test_the_users_own_sitecustomize_still_runs(project, start):
    project.write("site/sitecustomize.py", "import builtins; builtins.CUSTOMISED = True")
    env = [f"PYTHONPATH={project.path}/site"]
    run = project.job("assert CUSTOMISED\nbarrier()\nRANK and 1 / 0", env=env, warm=start == "warm")
    assert run.only("rank-failed", [1]).source == project.line_of("1 / 0")
