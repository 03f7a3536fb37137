"""The `tune` source: the results of each trial of an experiment."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from ray.tune import ExperimentAnalysis

from distlab.readers import json_file
from distlab.readers.base import File, Query, Sample, Unreadable, missing_key, sample
from distlab.readers.records import all_keys, has_key, passes, samples_in


@dataclasses.dataclass
class _Trial:
    facts: dict[str, Any]
    """Its last result, with its status and configuration."""
    results: File | None


def read(files: list[File], query: Query) -> Iterator[Sample]:
    states = [file for file in files if os.path.basename(file.path).startswith("experiment_state")]
    if not states:
        raise Unreadable("cut-short", f"{files[0].name} has no experiment_state file beside its trial's folder")
    name = os.path.dirname(states[0].name) or "."
    trials = _load_trials(states, {file.path: file for file in files})
    if not trials:
        raise Unreadable("empty", f"{name} holds no trials")
    facts = [trial.facts for trial in trials.values()]
    for field in query.where or ():
        if not has_key(facts, field):
            raise missing_key(name, field, all_keys(facts))
    found, cut = False, None
    for trial_id, trial in trials.items():
        chosen = passes((trial.facts,), query.where)
        if query.key is None:
            yield from [sample(1.0, group=trial_id)] * chosen
            continue
        rows, problem = _results(trial)
        if has_key(rows, query.key):
            found = True
            if chosen:
                cut = cut or problem
                unfiltered = dataclasses.replace(query, where=None)
                yield from samples_in(rows, unfiltered, f"trial {trial_id}", "training_iteration")
    if cut:
        raise cut
    if query.key is not None and not found:
        if not any("training_iteration" in each for each in facts):
            raise Unreadable("empty", f"none of the {len(trials)} trials in {name} reported a result")
        raise missing_key(name, query.key, all_keys(facts))


def _load_trials(states: list[File], files: dict[str, File]) -> dict[str, _Trial]:
    """Tune keeps a staging copy of an experiment, so a trial may be seen twice. The newer one counts."""
    # Loading a trial revives its S3 client, which would ask the cloud's metadata service for credentials.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    trials = {}
    for state in sorted(states, key=lambda file: os.path.getmtime(file.path)):
        if problem := json_file.parse(state)[1]:
            raise problem
        for trial in ExperimentAnalysis(state.path).trials:
            last = trial.run_metadata.last_result or {}
            facts = {**last, "config": trial.config, "status": trial.status, "trial_id": trial.trial_id}
            path = os.path.join(os.path.dirname(state.path), trial.storage.trial_dir_name or "", "result.json")
            trials[trial.trial_id] = _Trial(facts, files.get(path))
    return trials


def _results(trial: _Trial) -> tuple[list[Any], Unreadable | None]:
    if trial.results is None or os.path.getsize(trial.results.path) <= trial.results.start:
        return [trial.facts], None
    return json_file.parse(trial.results)
