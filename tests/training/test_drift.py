"""What `replicas` says of a drift: the ranks, the step, the parameter and the line."""

import pytest
from support.training import training_job

TRAINING = """
    def make(**options):
        model = DDP(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), **options)
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    def train(model, optimizer, steps, skip=None):
        for number in range(1, steps + 1):
            optimizer.zero_grad()
            (model(torch.randn(4, 2)) - torch.randn(4, 1)).square().mean().backward()
            if number != skip:
                optimizer.step()

    torch.manual_seed(RANK)
"""


def run(project, body, **options):
    return training_job(project, TRAINING + body, **{"nodes": 3, **options})


def indented(*lines):
    return "".join(f"    {line}\n" for line in lines)


DRIFTS = {
    "bypass": (["model, sgd = make()", "train(model, sgd, 2)", "train(model.module, sgd, 2)"], [0, 1, 2], 3),
    "skipped-step": (["train(*make(), 5, skip=3 if RANK == 1 else None)"], [1], 3),
    "skipped-last-step": (["train(*make(), 5, skip=5 if RANK == 2 else None)"], [2], 5),
    "skipped-only-step": (["train(*make(), 1, skip=1 if RANK == 0 else None)"], [0], 1),
    "skipped-after-join": (
        [
            "model, sgd = make()",
            "with model.join(): train(model, sgd, 1 + RANK)",
            "train(model, sgd, 2, skip=2 if RANK == 0 else None)",
        ],
        [0],
        5,
    ),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_drift_is_named_by_rank_step_parameter_and_line(project, name):
    lines, ranks, step = DRIFTS[name]
    finding = run(project, indented(*lines)).only("replica-drift", ranks)
    assert finding.nodes == [f"node{rank}" for rank in ranks]
    assert finding.source == project.line_of("optimizer.step()")
    assert "parameter 0.weight differs" in finding.message and f"step {step} at" in finding.message
    assert ("on every rank or on none" if name.startswith("skipped") else ".module") in finding.fix
    assert ("rank 2 took 4 steps in all" in finding.evidence) == (name == "skipped-last-step")


def test_one_parameter_late_in_a_long_run(project):
    body = """
    model, sgd = make()
    train(model, sgd, 250)
    model.module[2].bias.data += RANK == 1
    train(model, sgd, 1)
    """
    finding = run(project, body).only("replica-drift", [1])
    assert "parameter 2.bias differs" in finding.message and "before optimizer step 251 at" in finding.message


def test_one_row_of_a_large_table(project):
    body = """
    model = DDP(nn.Embedding(5000, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(3):
        model(torch.tensor([RANK + 3 * number])).sum().backward()
        model.module.weight.grad[100, 1] += RANK == 2 and number == 1
        optimizer.step()
    """
    assert "by optimizer step 3" in run(project, body).only("replica-drift", [2]).message


@pytest.mark.sweep
def test_drift_is_found_in_ranks_that_torchrun_starts_cold(project_on_each_runtime):
    body = indented(*DRIFTS["skipped-step"][0])
    run(project_on_each_runtime, body, launcher="torchrun", warm=False, timeout=300).only("replica-drift", [1])


def test_several_models_optimizers_and_groups(project):
    body = """
    pair, alone = dist.new_group([0, 1]), dist.new_group([2])
    train(*make(process_group=pair if RANK < 2 else alone), 2 + RANK // 2)
    (first, _), (second, optimizer) = make(), make()
    for layer in (0, 2):
        train(first, torch.optim.SGD(first.module[layer].parameters(), lr=0.1), 1)
        train(second, optimizer, 1)
    if RANK == 0:
        private = nn.Linear(2, 1)
        train(private, torch.optim.SGD(private.parameters(), lr=0.1), 2)
    dist.barrier()
    dist.destroy_process_group()
    if RANK == 0:
        train(second.module, optimizer, 1)
    """
    finished = run(project, '    dist.init_process_group("gloo")\n' + body, joins=False).assert_passed()
    assert "the replicas agree" in finished.result.check("replicas").summary


def test_ranks_that_run_out_of_data_first_in_turn(project):
    body = """
    model, optimizer = make()
    for epoch in range(3):
        with model.join():
            train(model, optimizer, 1 + (RANK + epoch) % 3)
    """
    assert "the replicas agree" in run(project, body).assert_passed().result.check("replicas").summary


def test_thousands_of_parameters(project):
    body = """
    model = DDP(nn.ParameterDict({f"{'long_name_' * 10}{n}": torch.ones(1) for n in range(1600)}))
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    """
    assert run(project, body).assert_passed().result.check("replicas").summary.endswith("after 1 optimizer step")


def test_a_rank_that_crashed_before_its_step_skipped_nothing(project):
    body = """
    model, optimizer = make()
    train(model, optimizer, 5, skip=5 if RANK == 2 else None)
    assert RANK != 2
    """
    run(project, body).only("rank-failed", [2])


def test_a_rank_that_was_stopped_before_its_step_skipped_nothing(project):
    body = """
    import signal
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    train(*make(), 5, skip=5 if RANK == 2 else None)
    print("reached", flush=True)
    time.sleep(60)
    """
    run(project, body, until="reached").assert_passed()


def test_drift_is_found_in_a_job_that_is_stopped(project):
    body = """
    model, optimizer = make()
    for number in itertools.count():
        train(model.module, optimizer, 1)
        print("step", number, flush=True)
        dist.barrier()
    """
    run(project, body, until="step 20").only("replica-drift", [0, 1, 2])


def test_with_nothing_to_compare_it_is_no_part_of_the_verdict_unless_asked_for(project):
    idle = {each.name: each.reason for each in project.job("barrier()").assert_clean().result.not_checked}
    assert idle["data"] == idle["replicas"] == idle["collectives"]
    assert idle["data"] == "no rank joined a torch.distributed group or took a step of a torch.optim optimizer"
    assert "took a step" in project.job("barrier()", replicas=True).unknown()
    assert "two ranks" in run(project, "    train(*make(), 2)", nodes=1, replicas=True).unknown()


def test_it_can_be_skipped(project):
    finished = run(project, indented(*DRIFTS["bypass"][0]), skip=["replicas"]).assert_passed()
    assert "replicas" not in [check.name for check in finished.result.checks]
