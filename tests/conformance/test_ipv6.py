"""Nodes with IPv6, alone or beside IPv4."""

import pytest
from distlab.base.errors import ScenarioError
from distlab.protocol.events import Blocked
from support.jobs import Project

ONLY, DUAL = "ipv6-only", "dual-stack"
# The usual barrier listens on IPv4 alone.
ON_BOTH = """
    import functools
    socket.create_server = functools.partial(socket.create_server, family=socket.AF_INET6, dualstack_ipv6=True)
    OTHER = "node1" if NODE == "node0" else "node0"
    def own_address():
        return socket.getaddrinfo(NODE, None)[0][4][0]
"""


def families_in(addresses):
    return [6 if ":" in each else 4 for each in addresses]


@pytest.mark.parametrize(
    ("condition", "first", "last"),
    [(ONLY, [6], [6]), (DUAL, [6, 4], [6, 4]), (f"{DUAL}: {{node: node1}}", [4], [6, 4])],
)
def test_each_node_has_its_families_with_ipv6_first(project_on_each_runtime, condition, first, last):
    body = """
    barrier()
    tell(own=[each[4][0] for each in socket.getaddrinfo(NODE, None, type=socket.SOCK_STREAM)])
    tell(links=sorted(line.split()[0] for line in open("/proc/net/if_inet6") if line.split()[-1] != "lo"))
    try:
        socket.create_connection(("fd00:99::1", 80), 5)
    except OSError as error:
        tell(outside=error.strerror)
    """
    run = project_on_each_runtime.job(ON_BOTH + body, condition=[condition]).assert_passed()
    assert [families_in(run.facts(rank)["own"]) for rank in (0, 1)] == [first, last]
    assert [len(run.facts(rank)["links"]) for rank in (0, 1)] == [first.count(6), 1]
    assert run.facts(1)["outside"] == "Network is unreachable"


def test_the_two_conditions_cannot_go_together(project):
    with pytest.raises(ScenarioError, match="cannot go with ipv6-only"):
        project.job("", condition=[ONLY, DUAL])


def test_a_listener_on_ipv4_is_told_so(project):
    body = """
        if RANK == 0:
            server = socket.create_server(("0.0.0.0", 7000))  # binds
            time.sleep(9)
        dial(MASTER, 7000, patience=2)
    """
    finding = project.job(body, condition=[ONLY]).only("unreachable", [0])
    assert "listens on 0.0.0.0:7000" in finding.message and "IPv4 only" in finding.message
    assert (finding.port, finding.source) == (7000, project.line_of("# binds"))
    project.job("barrier()", condition=[DUAL]).assert_clean()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("socket.gethostbyname(NODE)", "gethostbyname"),
        ("socket.gethostbyname(own_address())", "gethostbyname"),
        ("socket.socket().connect((OTHER, 7000))", "AF_INET sockets"),
        ("socket.socket(type=socket.SOCK_DGRAM).connect(('10.77.0.11', 80))", "an IPv4 route"),
        ("place = f'{own_address()}:29500'; host, port = place.split(':')", "bare colon: fd00:77::a4d:b:29500"),
        (
            "import urllib.parse as p; p.urlparse(f'tcp://{own_address()}:29500').port",
            "bare colon: fd00:77::a4d:b:29500",
        ),
        ("socket.create_connection((f'{own_address()}:29500'.split(':')[0], 29500))", "bare colon"),
    ],
)
def test_a_rank_that_takes_ipv4_for_granted_is_told_so(project, line, words):
    run = project.job(f"{ON_BOTH}\n    barrier()\n    if RANK == 1:\n        {line}  # here", condition=[ONLY])
    finding = run.only("unreachable", [1])
    assert words in finding.message and finding.source == project.line_of("# here")


def test_a_loop_that_never_gets_past_the_look_up_is_told_so(project):
    body = """
    barrier()
    while RANK:
        try:
            socket.gethostbyname(OTHER)  # here
        except OSError:
            time.sleep(0.1)
    """
    finding = project.job(ON_BOTH + body, condition=[ONLY], timeout=4).only("unreachable", [1])
    assert "gethostbyname" in finding.message and finding.source == project.line_of("# here")


def test_what_a_job_gets_by_without_is_a_note_and_no_cause_of_another_failure(project):
    body = """
    metrics = socket.socket(); metrics.bind(("0.0.0.0", 9100)); metrics.listen()
    try:
        socket.gethostbyname(NODE)
    except OSError:
        label = f"[{own_address()}]:9100"
    barrier()
    """
    notes = project.job(ON_BOTH + body, condition=[ONLY]).assert_passed().result.notes
    assert [("0.0.0.0:9100" in each.message, "gethostbyname" in each.message) for each in notes] == [(1, 0), (0, 1)]
    project.job(ON_BOTH + body + "int('x')", condition=[ONLY]).only("rank-failed")


def test_a_file_named_like_importlib_is_the_jobs_own(project):
    project.write(
        "importlib_tools.py", "import socket\nserver = socket.socket(); server.bind(('', 9100)); server.listen()"
    )
    body = "    import importlib_tools; barrier()"
    (note,) = project.job(ON_BOTH + body, condition=[ONLY]).assert_passed().result.notes
    assert "0.0.0.0:9100" in note.message


@pytest.mark.parametrize("family", [ONLY, DUAL])
@pytest.mark.parametrize("condition", ["firewall", "nat: [node0]"])
def test_the_relay_filters_ipv6(project_on_each_runtime, family, condition):
    body = """
    if RANK == 0:
        server = socket.create_server(("", 7000)); time.sleep(9)
    else:
        time.sleep(0.5), socket.create_connection((socket.getaddrinfo(MASTER, None)[0][4][0], 7000), 1.5)
    """
    run = project_on_each_runtime.job(ON_BOTH + body, condition=[family, condition])
    assert f"the {condition.partition(':')[0]} dropped it" in run.only("unreachable").message
    assert ":" in run.events(Blocked)[0].destination


@pytest.mark.parametrize("family", [ONLY, DUAL])
@pytest.mark.parametrize("fault", ["partition: [[node0], [node1]], for: 2", "delay: {node: node1, ms: 900}"])
def test_faults_reach_ipv6(project, family, fault):
    body = """
    import contextlib
    barrier()
    if RANK == 1:  # It leaves last, so the fault cannot catch that barrier instead.
        print("connected")
    with contextlib.suppress(ConnectionError):  # Rank 0 goes on until rank 1 has left.
        for _ in range(200):
            time.sleep(0.05)
            began = time.monotonic()
            barrier(); tell(waited=(waited := time.monotonic() - began))
            if RANK == 1 and waited > 0.8:
                break
    """
    faults = f"faults=[{{{fault}, when: {{output: connected}}}}]"
    assert project.job(ON_BOTH + body, condition=[family], set=[faults]).assert_passed().facts(1)["waited"] > 0.8


@pytest.mark.parametrize(
    ("condition", "body", "kind"),
    [
        ("busy-ports: [7000]", "socket.create_server((own_address(), 7000))", "port-in-use"),
        (
            "port-thief",
            "with socket.socket(socket.AF_INET6) as s: s.bind(('', 0)); port = s.getsockname()[1]\n"
            "    socket.create_server((own_address(), port))",
            "port-race",
        ),
        (
            "loopback-hostname",
            "RANK or (socket.create_server(('::1', 7000)), time.sleep(9)); dial(MASTER, 7000, 2)",
            "loopback-only",
        ),
    ],
)
def test_port_findings(project, condition, body, kind):
    body = body.replace("RANK or (", "RANK or (server := ")
    assert project.job(f"{ON_BOTH}\n    {body}", condition=[ONLY, condition]).kinds == [kind]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", ["ddp", "resume"])
@pytest.mark.parametrize(
    "condition", [ONLY, *(pytest.param(each, marks=pytest.mark.sweep) for each in (DUAL, f"{DUAL}: {{node: node1}}"))]
)
def test_the_correct_scenarios_pass(project, name, condition):
    project.run(name, condition=[condition], warm=True).assert_passed()


@pytest.mark.sweep
@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", ["ddp", "resume"])
@pytest.mark.parametrize("condition", [ONLY, DUAL, f"{DUAL}: {{node: node1}}"])
def test_the_correct_scenarios_pass_on_docker(shared_lab, tmp_path, name, condition):
    Project(shared_lab, tmp_path, "docker").run(name, condition=[condition], warm=True).assert_passed()


GROUP = "dist.init_process_group('gloo'); dist.barrier(); dist.destroy_process_group()"


@pytest.mark.needs("torch")
@pytest.mark.parametrize("more", [["no-dns"], ["shuffled-ranks", "second-nic"]], ids="+".join)
@pytest.mark.parametrize("options", [{}, {"rdzv-backend": "c10d"}], ids=["static", "c10d"])
def test_torchrun_works_on_ipv6_beside_other_conditions(project, more, options):
    settings = [f"jobs.main.options={options}"]
    project.torch_job(GROUP, launcher="torchrun", set=settings, condition=[ONLY, *more]).assert_passed()


@pytest.mark.needs("torch")
def test_gloo_between_two_families_is_explained(project):
    condition = [f"{DUAL}: {{node: node1}}"]
    finding = project.torch_job(GROUP, condition=condition, hang_after=3).only("unreachable", [1])
    assert "rank 0 on IPv4 and rank 1 on IPv6" in finding.message
    project.torch_job(GROUP, condition=condition, env=["GLOO_SOCKET_IFNAME=eth0"]).assert_passed()


@pytest.mark.needs("torch")
def test_ray_forms_its_cluster(project):
    project.write("job.py", "import ray; ray.init(); assert len(ray.nodes()) == 2")
    jobs = {"main": {"launcher": "ray", "command": "python job.py"}}
    project.run({"cluster": {"conditions": [ONLY]}, "jobs": jobs}).assert_passed()
