"""Two trials that do the same work: a function, and a class that Tune checkpoints and restores."""

import json
import os
import socket
import tempfile
import time
from pathlib import Path

from ray import tune


def descend(weight, config):
    """One step of gradient descent on (weight - 1) ** 2, at the experiment's pace."""
    time.sleep(1 / config["results_per_second"])
    return weight - config["lr"] * 2 * (weight - 1)


def result_of(weight, step, first_step):
    return {"score": -((weight - 1) ** 2), "step": step, "first_step": first_step}


def save(folder, weight, step, config):
    Path(folder, "state.json").write_text(json.dumps({"weight": weight, "step": step}))
    # Stands in for the bulk of a real model.
    Path(folder, "ballast.bin").write_bytes(os.urandom(config["checkpoint_bytes"]))


def load(folder):
    state = json.loads(Path(folder, "state.json").read_text())
    return state["weight"], state["step"]


def function_trainable(config):
    weight, first_step = 0.0, 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weight, first_step = load(folder)
    for step in range(first_step + 1, config["steps"] + 1):
        weight = descend(weight, config)
        result = result_of(weight, step, first_step)
        if step % config["checkpoint_every"] == 0 or step == config["steps"]:
            with tempfile.TemporaryDirectory() as folder:
                save(folder, weight, step, config)
                tune.report(result, checkpoint=tune.Checkpoint.from_directory(folder))
        else:
            tune.report(result)


class DurableTrainable(tune.Trainable):
    def setup(self, config):
        self.weight, self.steps_done, self.first_step = 0.0, 0, 0

    def step(self):
        self.weight = descend(self.weight, self.config)
        self.steps_done += 1
        print(f"step {self.steps_done} on {socket.gethostname()}")
        result = result_of(self.weight, self.steps_done, self.first_step)
        return result | {"done": self.steps_done >= self.config["steps"]}

    def save_checkpoint(self, checkpoint_dir):
        save(checkpoint_dir, self.weight, self.steps_done, self.config)

    def load_checkpoint(self, checkpoint_dir):
        self.weight, self.steps_done = load(checkpoint_dir)
        self.first_step = self.steps_done
