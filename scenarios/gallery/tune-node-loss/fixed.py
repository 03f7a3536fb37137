import os
import tempfile
import time
from pathlib import Path

import ray
from ray import tune


def train(config):
    first = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first = int(Path(folder, "step.txt").read_text()) + 1
    for step in range(first, 8):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step.txt").write_text(str(step))
            tune.report({"step": step}, checkpoint=tune.Checkpoint.from_directory(folder))
        print(f"saved step {step}")
        time.sleep(1)


@ray.remote(num_cpus=1, resources={"node:__internal_head__": 0.01})
class OtherWork:
    """Keeps the head busy until the trial has started on a worker node."""

    def is_up(self):
        return True


class FreeTheHead(tune.Callback):
    def on_trial_result(self, **details):
        while other_work:
            ray.kill(other_work.pop())


ray.init()
other_work = [OtherWork.remote()] if len(ray.nodes()) > 1 else []
ray.get([each.is_up.remote() for each in other_work])
config = tune.RunConfig(
    storage_path=os.path.abspath("results"),
    failure_config=tune.FailureConfig(max_failures=3),
    callbacks=[FreeTheHead()],
    verbose=0,
)
results = tune.Tuner(train, run_config=config).fit()
if results.errors:
    raise results.errors[0]
