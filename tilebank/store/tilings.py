"""Twin tilings, which cut the same places into different numbers of pixels, and the name of a choice among them.

Models of twin tilings can be concatenated. Such a choice is named `conch@256um-448px+uni@256um-224px`.
"""

import json
from collections.abc import Mapping
from typing import Any

from tilebank.store.records import TilingRule
from tilebank.store.snapshot import Snapshot


def first_twins(snapshot: Snapshot) -> dict[str, str]:
    """For each tiling, the one with the fewest pixels among it and its twins."""
    rules = snapshot.find(TilingRule)
    sized = [rule for rule in rules if isinstance(rule.rule.get("tile_px"), int) and _cut_here(rule.rule)]
    first: dict[str, str] = {}
    twins = {rule.tiling: rule.tiling for rule in rules}
    for rule in sorted(sized, key=lambda rule: (rule.rule["tile_px"], rule.tiling)):
        twins[rule.tiling] = first.setdefault(json.dumps(rule.rule | {"tile_px": None}, sort_keys=True), rule.tiling)
    return twins


def _cut_here(rule: Mapping[str, Any]) -> bool:
    """Whether tilebank itself made a tiling. Another tool's tile in pixels may be one of any size."""
    return "background" in rule or "patches" in rule


def joint_name(tilings: Mapping[str, str]) -> str:
    """The name for these tilings, by model: the tiling's own, if they are all one."""
    names = set(tilings.values())
    if len(names) == 1:
        return names.pop()
    return "+".join(f"{model}@{tiling}" for model, tiling in sorted(tilings.items()))


def by_model(name: str) -> dict[str, str]:
    """The tiling of each model in a joint name. It is empty for any other name."""
    parts = [part.partition("@") for part in name.split("+")]
    return {model: tiling for model, _, tiling in parts} if len(parts) > 1 and all(all(part) for part in parts) else {}


def names_in(name: str) -> list[str]:
    """The tilings that a name stands for."""
    return sorted(set(by_model(name).values())) or [name]


def rule_of(snapshot: Snapshot, name: str) -> dict[str, Any]:
    """A tiling's rule. That of a joint name is what its twins have in common."""
    names = names_in(name)
    rule = next((record.rule for record in snapshot.find(TilingRule, tiling=names)), {})
    return {term: value for term, value in rule.items() if len(names) == 1 or term != "tile_px"}
