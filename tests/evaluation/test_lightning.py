"""Lightning puts its own sampler into the job's loaders."""

JOB = """
    import os, torch, lightning
    from torch.utils.data import DataLoader

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def validation_step(self, batch):
            self.log("val_loss", self.layer(batch).square().mean(), sync_dist=True, batch_size=len(batch))

    torch.manual_seed(0)
    samples = DataLoader(torch.randn(7, 4), batch_size=2)
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=1, num_nodes=int(os.environ["WORLD_SIZE"]))
    trainer.validate(Model(), samples)
"""


def test_the_fix_for_padding_names_the_setting_that_stops_it(project):
    run = project.job(JOB, prelude="", check=["evaluation"], warm=True)
    finding = run.only("metric-mismatch")
    assert finding.what == ["padding"] and "use_distributed_sampler=False" in finding.fix
