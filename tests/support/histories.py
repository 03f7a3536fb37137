"""Histories made from events alone, for testing what reads them without starting a cluster."""

from distlab.checks.judging import judge
from distlab.history.history import History
from distlab.history.runs import Run, Runs
from distlab.protocol import events
from distlab.scenario.model.scenario import Scenario

PROJECT = "/home/user/project"
LIBRARY = "/venv/lib/site-packages"


def stack(line, function="main", file="train.py", library_frames=0):
    """A stack whose innermost line of the user's own is `file:line`."""
    below = [[f"{LIBRARY}/torch/module{n}.py", 10 + n, f"call{n}"] for n in range(library_frames)]
    return [[f"{PROJECT}/{file}", line, function], *below]


class HistoryBuilder:
    """A torchrun job whose ranks have started. Each event comes a millisecond after the last."""

    def __init__(self, nodes=2, ranks_per_node=2, job="train", listener=None, **run):
        self.history = History()
        self.job = job
        self.now = 0.0
        self.world = nodes * ranks_per_node
        self.processes = {}
        self.plan = {f"node{n}": list(range(n * ranks_per_node, (n + 1) * ranks_per_node)) for n in range(nodes)}
        self.addresses = {node: f"10.0.0.{index + 2}" for index, node in enumerate(self.plan)}
        self._listener = listener
        defaults = {"runtime": "namespaces", "seed": 7, "project": PROJECT, "home": "/home/user"}
        self.add(events.RunStarted(**{**defaults, "addresses": self.addresses, **run}))
        self.add(events.JobStarted(job=job, ranks=self.plan))
        self.launchers = {node: self.spawn(node, argv=["torchrun", "train.py"]) for node in self.plan}
        for launcher in self.launchers.values():
            self.add(events.Identified(process=launcher, role="launcher"))
        self.start_ranks()

    @property
    def scenario(self):
        job = {"command": "python train.py", "ranks_per_node": self.world // len(self.plan)}
        return Scenario.model_validate(
            {"project": PROJECT, "cluster": {"nodes": len(self.plan)}, "jobs": {self.job: job}}
        )

    def add(self, event):
        self.now = event.time = round(self.now + 0.001, 6)
        self.history.add(event)
        if self._listener:
            self._listener(event, self.history)
        return event

    def wait(self, seconds):
        self.now += seconds

    def spawn(self, node, parent=None, argv=()):
        process = f"{node}:{len(self.history.roster.processes) + 1}"
        self.add(events.Spawned(process=process, job=self.job, parent=parent, argv=list(argv)))
        return process

    def start_ranks(self):
        """Starts every rank. Once they have exited, this starts the next attempt."""
        for node, ranks in self.plan.items():
            for local_rank, rank in enumerate(ranks):
                self.processes[rank] = self.spawn(node, self.launchers[node], ["python", "train.py"])
                self.by(rank, events.Identified, role="rank", rank=rank, local_rank=local_rank, world=self.world)

    def by(self, who, kind, /, **fields):
        """Adds an event of rank `who`."""
        return self.add(kind(process=self.processes[who], **fields))

    def actor(self, rank):
        return self.history.roster.actor(self.processes[rank])

    def join(self):
        for rank in self.processes:
            self.by(rank, events.Joining, rank=rank, world=self.world)
        for rank in self.processes:
            self.by(rank, events.Joined, rank=rank, world=self.world, backend="gloo")

    def collective(self, sequence, operation="all_reduce", line=30):
        for rank in self.processes:
            fields = {
                "sequence": sequence,
                "operation": operation,
                "shapes": [[64, 32]],
                "stack": stack(line),
            }
            self.by(rank, events.Collective, group="default", **fields)

    def write(self, rank, path, how="overwrite", line=41):
        return self.by(rank, events.FileChanged, path=self.history.absolute(path), how=how, stack=stack(line))

    def finish(self, how="finished"):
        """Lets every process that still runs exit with 0, and ends the job."""
        for process in reversed(self.history.roster.processes.values()):
            if process.exit is None:
                self.add(events.Exited(process=process.id, status=0))
        self.add(events.JobEnded(job=self.job, how=how))
        return self.history


def judge_history(scenario, history):
    return judge(Runs(Run(scenario, history)))


def with_checks(scenario, **checks):
    return Scenario.model_validate(scenario.model_dump(exclude_unset=True) | {"checks": checks})
