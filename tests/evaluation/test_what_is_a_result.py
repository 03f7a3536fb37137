"""Much that a correct job publishes depends on its ranks, and none of that is a finding."""

import pytest
from distlab.checks.evaluation.check import EvaluationCheck
from distlab.lab.stored import StoredRun
from support.evaluation import evaluating_job, holds, mismatch, not_checked

RIGHT = """
totals = reduced(sums(own_share(rows(37, seed=2))))
say(f"val loss {totals[0] / totals[2]:.4f}")
"""
UNREDUCED = RIGHT.replace("reduced", "")

NOISY = """
import logging
logging.basicConfig(level=logging.INFO, format=f"%(asctime)s [rank {RANK}] %(message)s")
model, data = DDP(net()), rows(64)
optimizer, best, history = sgd(model, lr=0.05 * WORLD), 0.0, []
for epoch in range(2):
    began = time.time()
    losses = fit(model, DataLoader(data, 8, sampler=DistributedSampler(data, seed=epoch)), optimizer)
    model.eval()
    totals, each_batch = torch.zeros(3), []
    with torch.no_grad():
        for x, y in DataLoader(Subset(rows(37, seed=2), range(RANK, 37, WORLD)), 8):
            loss = F.cross_entropy(logits := model.module(x), y, reduction="sum")
            totals += torch.tensor([loss, (logits.argmax(1) == y).sum(), len(y)])
            each_batch.append(loss.item())
            if RANK == 0:
                logging.info(f"so far {totals[0] / totals[2]:.4f}")
    logging.info(f"my loss {totals[0] / totals[2]:.4f}")
    write(f"out/rank{RANK}.json", json.dumps({"loss": (totals[0] / totals[2]).item()}))
    own = (totals[0] / totals[2]).item()
    dist.all_reduce(totals)
    loss, accuracy = (totals[:2] / totals[2]).tolist()
    best, train = max(best, accuracy), sum(losses) / len(losses)
    history.append({"train": train, "val": loss, "gap": loss - train, "batches": each_batch, "t": time.time() - began})
    if RANK == 0:
        logging.info(f"epoch {epoch} train {train:.4f} lr {0.05 * WORLD:.3f} steps {len(losses)} ranks {WORLD:.1f}")
        logging.info(f"val {loss:.4f} best {best:.3f} in {time.time() - began:.2f}s, local loss {own:.4f}")
        write("out/history.json", json.dumps(history))
"""


def test_times_counts_training_losses_running_and_own_values_are_no_results(project):
    run = evaluating_job(project, NOISY, start="").assert_passed()
    assert (
        run.result.check("evaluation").summary == "with the same weights, val and best are the same on one rank as on 2"
    )
    (note,) = (each for each in run.result.notes if each.kind == "own-training-loss")
    assert project.line_of("epoch {epoch} train") in note.message
    check, stored = EvaluationCheck(), StoredRun(run.folder.path)
    assert stored.judge().checks == run.result.checks
    assert check.found_settings(check.Settings(), stored._as_runs()) == {"evaluation": {"results": ["val", "best"]}}


def test_a_value_that_each_rank_prints_is_its_own(project):
    why, _ = not_checked(project, UNREDUCED.replace("say", "print"))
    assert "each rank publishes its own val loss" in why


@pytest.mark.parametrize(
    "data",
    [
        "DataLoader(rows(16, seed=2 + RANK), 8)",
        pytest.param("DataLoader(rows(32 // WORLD, seed=2), 8)", marks=pytest.mark.sweep),
        pytest.param("DataLoader(rows(16, seed=random.getrandbits(30)), 8)", marks=pytest.mark.sweep),
        pytest.param("own_share(Augmented(rows(37, seed=2)))", marks=pytest.mark.sweep),
        pytest.param("[rows(8, seed=2)[torch.randint(8, (16,))] for _ in range(3)]", marks=pytest.mark.sweep),
        pytest.param("[rows(64, seed=2)[torch.randperm(64)[RANK::WORLD]]]", marks=pytest.mark.sweep),
        pytest.param("itertools.islice(own_share(rows(64, seed=2)), 2)", marks=pytest.mark.sweep),
    ],
)
def test_data_that_is_random_or_made_by_each_rank_is_not_checked(project, data):
    why, _ = not_checked(project, RIGHT.replace("own_share(rows(37, seed=2))", data))
    assert "one rank does not evaluate the same samples" in why


@pytest.mark.sweep
def test_noise_in_an_evaluation_is_not_checked(project):
    noise = "model.register_forward_hook(lambda _, __, logits: logits + torch.randn_like(logits))\n"
    why, _ = not_checked(project, noise + RIGHT)
    assert "from run to run" in why


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        ("say('loss 0.5')", {}, "evaluated no torch model"),
        ("sums(own_share(rows(8)))", {}, "no published value"),
        (RIGHT, {"nodes": 1}, "has one rank"),
    ],
)
def test_a_job_with_nothing_to_compare_costs_no_run(project, body, options, words):
    why, variants = not_checked(project, body, **options)
    assert words in why and variants == []


def test_a_job_that_refuses_one_rank_is_not_at_fault(project):
    why, _ = not_checked(project, "assert WORLD > 1\n" + RIGHT)
    assert "did not run on one rank" in why


@pytest.mark.sweep
def test_settings_choose_the_results(project):
    body = RIGHT + UNREDUCED.replace("val loss", "other")

    def run(**settings):
        return evaluating_job(project, body, check=[], set=[f"checks.evaluation={settings}"])

    run(ignore=["other"]).assert_passed()
    run(results=["loss"]).assert_passed()
    assert "no result named typo" in run(results=["loss", "typo"]).unknown()
    assert "`checks.evaluation.ignore`" in run(ignore=["*"]).unknown()


def test_a_mistake_that_metrics_reports_is_reported_once(project):
    metrics = r"checks.metrics=[{published: {output: 'val loss (\S+)'}, equals: 100}]"
    run = evaluating_job(project, UNREDUCED, set=[metrics])
    assert [each.kind for each in run.result.findings] == ["metric-mismatch"], repr(run)
    assert any("rank 0's share alone" in each.message for each in run.result.notes)


def test_a_job_that_is_stopped_before_it_evaluates_gets_there_with_short_passes(project):
    start = "fit(DDP(model := net()), batches(split_loader(rows(4000))))\n"
    body = "loss = evaluate(model, split_loader(rows(32, seed=2))) / (32 / WORLD)\nif RANK == 0: print('loss', loss)"
    mismatch(project, "one-share", body, start=start, until_step=10)


@pytest.mark.sweep
def test_a_job_that_evaluates_on_rank_zero_alone_holds(project):
    assert holds(project, "if RANK == 0:\n    print('loss', sums(DataLoader(rows(37, seed=2), 8))[0].item() / 37)")


def test_noise_from_a_seeded_generator_is_not_checked(project):
    noisy = "(x + torch.randn(x.shape, generator=noise), y) for x, y in own_share(rows(64, seed=2))"
    body = "noise = torch.Generator().manual_seed(0)\n" + RIGHT.replace("own_share(rows(37, seed=2))", noisy)
    assert "one rank does not evaluate the same samples" in not_checked(project, body)[0]


@pytest.mark.sweep
def test_a_meters_own_value_before_the_whole_is_no_result(project):
    body = """
    own = sums(own_share(rows(37, seed=2)))
    whole = reduced(own.clone())
    say(f"Averaged stats: loss: {own[0] / own[2]:.4f} ({whole[0] / whole[2]:.4f})")
    """
    assert "loss (2) is the same" in holds(project, body)
