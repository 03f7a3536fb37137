"""A cluster that is ready for a run: what the run's jobs and faults all work with."""

from __future__ import annotations

import hashlib
import marshal
import time

from distlab.base.caller import Caller
from distlab.cluster.cluster import LiveCluster
from distlab.cluster.conditions import ConditionEffects
from distlab.cluster.disks import inner_folders
from distlab.cluster.environment import base_environment
from distlab.cluster.gpus import Gpus
from distlab.execution.clocks import SeparateClocks, share_one_clock
from distlab.execution.collecting import checked_paths, links_in_patterns
from distlab.execution.recorder import Recorder
from distlab.history.observations import Observations, PackagedProbe
from distlab.protocol.node_paths import RUN
from distlab.protocol.probe_channel import MARSHAL_VERSION, SETTINGS_IN_SOURCE, describe_probe
from distlab.protocol.requests import Begin, WatchSettings, WriteText
from distlab.protocol.training import STEP_TRIGGER_PROBE
from distlab.scenario.model.scenario import Scenario

_SHORTEST_PATIENCE_S = 3.0


class RunContext:
    def __init__(
        self,
        scenario: Scenario,
        observations: Observations,
        caller: Caller,
        cluster: LiveCluster,
        effects: ConditionEffects,
        gpus: Gpus,
        recorder: Recorder,
    ) -> None:
        self.scenario = scenario
        self.observations = observations
        self.caller = caller
        self.cluster = cluster
        self.connection = cluster.connection
        self.effects = effects
        self.gpus = gpus
        self.recorder = recorder
        self.is_warm = cluster.plan.templates is not None
        self.shared_variables: dict[str, str] = {}
        """The named groups of `ready` patterns."""
        self.is_paused = False
        """While someone is in a debugger, no limit runs out."""
        self.clock_s = 0.0
        """The time that counts against limits."""
        self.lateness_s = 0.0
        """The same, less the time that the other nodes took to start their processes, as to warm an interpreter."""
        self.patience_s = max(scenario.hang_after, _SHORTEST_PATIENCE_S)
        """How long a trigger waits for ranks that are behind and make no progress."""
        self.down_nodes: list[str] = []
        """Once for each fault that keeps it down."""
        self._base_environment = base_environment(cluster.plan.system, cluster.blueprint.home)
        recorder.attach(self.connection)
        self._probes = [self._install(name, probe) for name, probe in observations.probes.items()]
        if steps := sorted({trigger.step for trigger in scenario.triggers if trigger.step}):
            source = "distlab.probe.training.step_trigger"
            self._probes.append(describe_probe(STEP_TRIGGER_PROBE, source, {"steps": steps}))
        if any(fault.preempt and fault.preempt.signal != "KILL" for fault in scenario.faults):
            self._probes.append(describe_probe("signal-handlers", "distlab.probe.signal_handlers", {}))
        self.clocks: SeparateClocks | None = None
        self._begin()

    def _install(self, name: str, probe: PackagedProbe) -> str:
        if probe.source is None:
            return describe_probe(name, str(probe.module), probe.settings)
        settings = marshal.dumps(probe.settings, MARSHAL_VERSION)
        source = f"{probe.source}\n{SETTINGS_IN_SOURCE} = __import__('marshal').loads({settings!r})\n"
        path = f"{RUN}/probes/{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
        for node in self.cluster.plan.nodes:
            self.connection.tell(node, WriteText(path=path, text=source))
        return describe_probe(name, path, {})

    def _begin(self) -> None:
        run, nodes = self.recorder.history.run, self.cluster.plan.nodes
        folders = inner_folders(self.scenario, run.home, self.cluster.plan.disks)
        checked = checked_paths(self.scenario, self.observations, run)
        for link in links_in_patterns(self.observations, run):
            self.recorder.add(link)
        common = WatchSettings(can_hold_saves=any(trigger.writing for trigger in self.scenario.triggers))
        asked_at = time.monotonic()
        replies = self.connection.ask_each(
            {
                node: Begin(watched=run.watched, checked_paths=checked, folders=folders, settings=settings | common)
                for node, settings in self.effects.watch_settings.items()
            }
        )
        if spread := self.cluster.spread:
            self.clocks = SeparateClocks(self.connection, self.recorder, spread.addresses)
        else:
            share_one_clock(self.recorder, nodes, asked_at, replies[nodes[0]].monotonic)

    def node_environment(self, node: str, launchers_probes: tuple[str, ...] = ()) -> dict[str, str]:
        of_launcher = [describe_probe(each.removeprefix("distlab.probe."), each, {}) for each in launchers_probes]
        own = {"DISTLAB_NODE": node, "DISTLAB_NODE_ADDRESS": self.cluster.addresses[node]}
        own["DISTLAB_PROBES"] = " ".join([*self.gpus.probes(node), *self._probes, *of_launcher])
        if self.is_warm and self.effects.late_s:
            own["DISTLAB_LATE_S"] = str(max(self.effects.late_s.values()))
        variables = self._base_environment | own | self.gpus.variables(node)
        return variables | self.effects.variables_of(node, self.cluster.plan.system) | self.shared_variables

    def is_up(self, node: str) -> bool:
        return self.lateness_s >= self.effects.late_s.get(node, 0) and node not in self.down_nodes
