"""What `run.json` says of an experiment. docs/training.md has the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tilebank.evaluate.experiment.experiment import Experiment, features
from tilebank.evaluate.runs import local_paths
from tilebank.evaluate.runs.folders import FORMAT, RunRecord
from tilebank.evaluate.sites.check import sites_hash
from tilebank.names import split_names
from tilebank.store.snapshot import Snapshot

LEFT_OUT = "left out"  # a record's `normal_tissue`. An older one has none, and kept it.


def heading(snapshot: Snapshot, kind: str, folder: Path) -> RunRecord:
    """How every `run.json` begins. The store's location is the way to it from the run's folder."""
    location = local_paths.relative_to(folder, snapshot.folder.root)
    store = {"location": location, "uuid": snapshot.uuid, "version": snapshot.version}
    return {"format": FORMAT, "kind": kind, "tilebank": version("tilebank"), "store": store}


def describe(experiment: Experiment, settings: Mapping[str, Any], method: dict[str, Any]) -> RunRecord:
    """The part of `run.json` that `train` and `probe` share. `settings` are the options, in the command's own terms."""
    snapshot, training = experiment.snapshot, experiment.participants[0]
    cohorts = {}
    for each in experiment.participants:
        role = {"role": "train" if each is training else "test", "members": split_names(each.name)}
        cohorts[each.name] = role | {"classes": experiment.class_counts(each)} | each.counts
        if each.steps:
            cohorts[each.name]["selection"] = local_paths.shortened(each.steps)
    conditions = {name: local_paths.shortened(settings[name]) for name in ("where", "test_where")}
    record = features(snapshot, experiment.models, experiment.samples.tiling) | {
        "settings": dict(settings) | conditions,
        "origins": {name: snapshot.origins[name] for name in split_names(cohorts)},
        "training": method,
        "positive": experiment.positive,
        "data": experiment.data_hash,
        "fingerprint": experiment.fingerprint(method),
        "sites": sites_hash(experiment),
        "normal_tissue": LEFT_OUT if training.keeps_normal_out else "kept",
        "cohorts": cohorts,
    }
    if training.tile_condition:
        record["tile_condition"] = asdict(training.tile_condition)
    if experiment.options.drop_leaks or len(experiment.leaks):
        record["leaks"] = {part: _by_fold(experiment, part) for part in ("test", "validation")}
    return json.loads(json.dumps(record))  # as it will be read back


def _by_fold(experiment: Experiment, part: str) -> list[int]:
    """How many leaking slides were taken out of one part of each fold."""
    return [len(experiment.leaks.filter(part=part, fold=fold)) for fold in range(experiment.fold_count)]


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Where two JSON values differ, as `training.epochs: 32, now 8`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [d for key in old | new for d in differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))]
    return [] if json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True) else [f"{name}: {old}, now {new}"]
