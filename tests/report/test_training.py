"""The report's section on training, from real jobs."""

import math

from distlab.report.html import training
from support.reports import embedded, evaluate
from support.training import training_job

LOOK = """
    const all = selector => [...document.querySelectorAll(`#training ${selector}`)];
    const hover = (node, across, down) => {
        const box = node.getBoundingClientRect();
        const at = {clientX: box.left + box.width * across, clientY: box.top + box.height * down};
        node.dispatchEvent(new PointerEvent("pointermove", at));
        return document.querySelector(".tooltip").innerText;
    };
    const seen = {
        text: document.querySelector("#training").innerText,
        lines: all(".curve:first-child .rank").length,
        drawn: [".trouble", ".cells.shared", ".cells.unseen", ".cells.alone"].map(
            each => all(`svg ${each}`).some(node => node.getBBox().width > 0)),
        isWellFormed: all("path").every(node => !/NaN|undefined|null/.test(node.getAttribute("d"))),
        tips: [hover(all(".curve svg")[0], 0.95, 0.5), hover(all(".strip svg")[0], 0.5, 0.1)],
    };
    Object.assign(all("select")[0], {value: 2}).dispatchEvent(new Event("change"));
    return {...seen, evaluation: all(".facts")[0].innerText};
"""


def view_of(run):
    (view,) = embedded(run.folder.report_file)["training"]["views"]
    return view


def counts(of_pass, kind):
    return [sum(row[kind]) for row in of_pass["rows"]]


def test_a_correct_job_shows_its_own_losses_and_shares(project):
    body = """
    model = DDP(net())
    tell(losses=fit(model, batches(split_loader(rows()))))
    tell(norm=sum(each.grad.square().sum().item() for each in model.parameters()) ** 0.5)
    """
    run = training_job(project, body).assert_passed()
    view = view_of(run)
    loss, norm = view["curves"]
    for rank in (0, 1):
        pairs = zip(loss["points"][rank], run.facts(rank)["losses"], strict=True)
        assert all(math.isclose(point[0], real, rel_tol=1e-4) for point, real in pairs)
        assert math.isclose(norm["points"][rank][-1][0], run.facts(rank)["norm"], rel_tol=1e-3)
    assert [(counts(each, "alone"), each["shared"], sum(each["unseen"])) for each in view["samples"]] == [
        ([32, 32], 0, 0)
    ] * 2


def test_the_page_shows_duplicates_and_nan(project):
    body = """
    model, data = DDP(net()), Augmented(rows())
    torch.manual_seed(RANK)
    optimizer = sgd(model)
    for number, (x, y) in enumerate(batches(DataLoader(data, 8, sampler=DistributedSampler(data, rank=0))), 1):
        step(model, optimizer, x * (float("nan") if number == 6 and RANK else 1), y)
    evaluate(model, split_loader(rows(16, seed=2), 4))
    """
    seen = evaluate(training_job(project, body).folder.report_file, LOOK)
    assert "64 samples · 32 on several ranks · 32 never seen" in seen["text"]
    assert "first NaN at step 6 on rank 1" in seen["text"] and "first NaN at step 6 on ranks 0, 1" in seen["text"]
    assert (seen["lines"], seen["drawn"], seen["isWellFormed"]) == (2, [True, True, True, False], True)
    assert "rank 1: NaN at step 8" in seen["tips"][0] and seen["tips"][1].startswith("rank 0, sample ")
    assert seen["evaluation"] == "16 samples · none on several ranks"


def test_shards_with_the_same_indices_are_not_drawn_as_shared(project):
    view = view_of(training_job(project, "fit(DDP(net()), DataLoader(rows(32, seed=RANK), 8))").assert_passed())
    assert (counts(view["samples"][0], "alone"), view["samples"][0]["size"]) == ([32, 32], 64)


def test_a_long_job_with_no_loader_is_thinned_and_keeps_its_spike(project):
    body = """
    model = net()
    optimizer = sgd(model, lr=0)
    for number in range(1, 1001):
        loss = model(torch.randn(2, 8)).sum() * 0 + (1000 if number == 777 else 1)
        loss.backward()
        optimizer.step()
    """
    view = view_of(training_job(project, body, nodes=1))
    (points,) = view["curves"][0]["points"]
    assert len(points) <= training.MOST_POINTS and view["steps"] == 1000
    assert [steps for steps, point in zip(view["curves"][0]["steps"], points, strict=True) if point[2] == 1000] == [
        [775, 777]
    ]
    assert view["samples"][0]["order"] == "step"


def test_a_job_that_took_no_step_has_no_such_section(project):
    run = training_job(project, "evaluate(net(), split_loader(rows()))")
    assert embedded(run.folder.report_file)["training"] is None
