"""What a pass says that it saw, and what is a note and no finding."""

import pytest
from support.training import fails, passes


def notes(run):
    return {note.kind: note.message for note in run.result.notes}


def test_a_pass_says_what_it_saw(project):
    run = passes(project, "fit(DDP(net()), batches(split_loader(rows(256)), 3))", ranks_per_node=2).assert_clean()
    assert run.result.check("data").summary == "4 ranks trained 24 steps on 256 samples, none twice in an epoch"
    assert run.result.check("replicas").summary == "the replicas agree after 24 optimizer steps"


def test_padding_is_a_note(project):
    body = """
        model = DDP(net())
        fit(model, batches(split_loader(rows())))
        evaluate(model, split_loader(rows(31, seed=2)))
    """
    assert "pads 31 samples with 1 " in notes(passes(project, body))["sampler-padding"]


@pytest.mark.parametrize(("seed", "kinds"), [("0", ["one-random-stream"]), ("RANK", [])])
def test_one_random_stream_is_a_note(project, seed, kinds):
    body = f"torch.manual_seed({seed})\nfit(DDP(net(nn.Dropout())), batches(split_loader(rows())))"
    assert list(notes(passes(project, body))) == kinds


def test_samples_that_no_rank_gets_are_a_note(project):
    body = """
        data = rows(128)
        fit(DDP(net()), batches(DataLoader(data, 8, sampler=DistributedSampler(data, num_replicas=4, rank=RANK))))
    """
    assert "64 of the 128 samples" in notes(passes(project, body))["unseen-samples"]


CENTRED = """
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("{name}", torch.zeros(16))

        def forward(self, z):
            self.{name}.lerp_(z.detach().mean(0), 0.1)
            return z - self.{name}

    fit(DDP(net(Centred()), broadcast_buffers=False), batches(split_loader(rows())))
"""


def test_a_ranks_own_statistic_is_a_note(project):
    assert "buffer 1.mean differs" in notes(passes(project, CENTRED.format(name="mean")))["own-buffer"]
    assert "buffer 1.centre differs" in fails(project, "replica-drift", CENTRED.format(name="centre")).message


def test_going_back_to_finite_weights_is_a_note(project):
    body = """
        model, pairs = DDP(net()), list(rows(8, seed=RANK).tensors)
        kept = copy.deepcopy(model.state_dict())
        fit(model, [(pairs[0] * torch.nan, pairs[1])])
        model.load_state_dict(kept)
        fit(model, batches(split_loader(rows())))
    """
    assert "optimizer step 1" in notes(passes(project, body))["recovered"]


def test_a_warning_still_names_the_jobs_own_line(project):
    body = "fit(DDP(net(), broadcast_buffers=True, forward_sync_buffers=True), batches(split_loader(rows())))"
    assert f"{project.path}/job.py:4: FutureWarning" in passes(project, body).log(0)
