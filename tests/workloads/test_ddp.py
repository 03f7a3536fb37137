import pytest
from distlab.scenario.model.conditions import CONDITIONS
from support.workloads import copy_scenario, plant

EPHEMERAL_PORTS = "32768-60999"
# Each experiment is several more runs, so only the tests that are about them make them.
QUICK = {"warm": True, "skip": ["gradients", "evaluation"]}


@pytest.fixture
def job(project):
    return copy_scenario(project, "ddp")


def run(job, **options):
    return job.run(job.path, **QUICK, **options)


def test_local_rank_zero_taken_for_rank_zero(job):
    plant(job, "train.py", "is_main = dist.get_rank() == 0", 'is_main = os.environ["LOCAL_RANK"] == "0"')
    failed = run(job)
    failed.only("non-zero-writer", [2])
    assert {(each.path, each.source) for each in failed.result.findings} == {
        ("out/model.pt", job.line_of("torch.save", "train.py")),
        ("out/metrics.json", job.line_of("write_text", "train.py")),
    }


def test_a_rank_zero_test_made_before_the_group_exists(job):
    right = "    device = join_group()\n    is_main = dist.get_rank() == 0\n"
    wrong = "    is_main = not dist.is_initialized() or dist.get_rank() == 0\n    device = join_group()\n"
    plant(job, "train.py", right, wrong)
    findings = run(job).result.findings
    assert {rank for each in findings if each.kind == "non-zero-writer" for rank in each.ranks} == {1, 2, 3}


def test_a_mean_of_the_ranks_means(job):
    plant(job, "train.py", "[errors.sum().item(), len(errors)]", "[errors.mean().item(), 1]")
    failed = run(job)
    failed.only("metric-mismatch", [0])
    against_ranks, against_one_process = (each.message for each in failed.result.findings)
    assert "val_loss" in against_ranks and "mean of" in against_ranks.partition("it matches")[2]
    assert "single process" in against_one_process


def test_the_experiments_name_a_wrong_step_and_a_wrong_result(job):
    plant(job, "train.py", "share = GLOBAL_BATCH / world", "share = GLOBAL_BATCH")
    plant(job, "train.py", "[errors.sum().item(), len(errors)]", "[errors.mean().item(), 1]")
    findings = job.run(job.path, warm=True, skip=["metrics"]).result.findings
    assert [(each.kind, each.what) for each in findings] == [
        ("gradient-mismatch", ["factor"]),
        ("metric-mismatch", ["mean-of-means"]),
    ]


def test_dictionaries_whose_keys_differ_between_ranks(job):
    # As many keys on each rank, so the reduction succeeds. Rank 3's extra one sorts last, and shifts the others.
    losses = "        optimizer.zero_grad()\n"
    plant(job, "train.py", losses, '        losses["size" if rank == 3 else "aux"] = errors.new_ones(())\n' + losses)
    failed = run(job)
    failed.only("metric-mismatch", [0])
    assert sorted(each.message.split()[0] for each in failed.result.findings) == ["train.mae", "train.mse"]


def test_dictionaries_in_another_order_on_one_node(job):
    plant(job, "train.py", "sorted(losses)", "sorted(losses, reverse=dist.get_rank() > 1)")
    finding = run(job).only("metric-mismatch", [0])
    assert "train.mse" in finding.message and "mae" in finding.message.partition("it matches")[2]


# Each group can hold at once.
SURVIVED = [
    [
        "shared-disk",
        "slow-disk: {seconds: 0.2}",
        "port-thief",
        "busy-ports: [8788, 29400]",
        f"firewall: [29500, {EPHEMERAL_PORTS}]",
        "loopback-hostname",
        "shuffled-ranks",
        "late-node: {seconds: 1}",
    ],
    ["nat", "no-dns", "second-nic: {named: true}", "late-node: {node: node0, seconds: 1}"],
    ["second-nic", "clock-skew"],
    ["ipv6-only", "nfs", "port-thief"],
    ["dual-stack"],
]


@pytest.mark.parametrize(
    "conditions",
    # A skewed clock takes another import of torch.
    [pytest.param(group, marks=[pytest.mark.sweep] * ("clock-skew" in group)) for group in SURVIVED],
    ids=lambda group: "+".join(each.split(":")[0] for each in group),
)
def test_the_correct_job_survives_conditions_together(project, conditions):
    assert_survived(project.run("ddp", **QUICK, conditions=conditions))


@pytest.mark.sweep
@pytest.mark.parametrize("condition", [*(each for group in SURVIVED for each in group), "slow-disk", "late-node"])
def test_the_correct_job_survives_each_condition(project_on_each_runtime, condition):
    assert_survived(project_on_each_runtime.run("ddp", warm=True, condition=condition))


def assert_survived(finished):
    # A node whose clock is off cannot be forked warm.
    assert {note.kind for note in finished.assert_passed().result.notes} <= {"cold-start"}, finished


def test_every_condition_is_tried():
    tried = {condition.split(":")[0] for group in SURVIVED for condition in group}
    assert tried == set(CONDITIONS)


def test_it_learns_the_same_on_ranks_that_do_not_divide_the_batch(project):
    project.run("ddp", warm=True, nodes=3, ranks_per_node=[2, 1, 2]).assert_clean()


def test_it_learns_the_same_on_gpus(project):
    finished = project.run("ddp", warm=True, gpus="simulated", replicas=True).assert_passed()
    assert finished.result.gpus == "simulated"


def test_it_survives_a_taken_port_by_being_given_another(project):
    options = {**QUICK, "condition": "busy-ports"}
    assert project.run("ddp", **options).only("port-in-use").port == 29500
    project.run("ddp", env={"MASTER_PORT": "29501"}, **options).assert_passed()


@pytest.mark.parametrize(
    ("condition", "kind"), [("loopback-hostname", "loopback-only"), ("second-nic: {named: true}", "unreachable")]
)
def test_it_fails_if_gloo_chooses_the_interface(job, condition, kind):
    plant(job, "train.py", "    choose_interface(store)\n", "")
    run(job, condition=condition, hang_after=3).only(kind)


@pytest.mark.parametrize("condition", ["firewall", "nat: [node0]"])
def test_what_no_job_on_gloo_survives_is_named(project, condition):
    project.run("ddp", warm=True, condition=condition, hang_after=3).only("unreachable")
