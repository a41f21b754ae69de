"""Tilings whose models can be concatenated, and the name of a choice among them.

Twins cut the same places into different numbers of pixels. A chosen tiling holds some of its parent's tiles. A choice
among them is named `conch@256um-448px+uni@256um-224px`.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilebank.store.records import TilingRule
from tilebank.store.snapshot import Snapshot


def first_twins(snapshot: Snapshot) -> dict[str, str]:
    """For each tiling, the one with the fewest pixels among it and its twins."""
    rules = snapshot.find(TilingRule)
    # The same part of two twins is a pair of twins, in a share that has neither whole.
    cut = [TilingRule(rule.tiling, _part_as_cut(rule)) for rule in rules]
    sized = [rule for rule in cut if isinstance(rule.rule.get("tile_px"), int) and _cut_here(rule.rule)]
    first: dict[str, str] = {}
    twins = {rule.tiling: rule.tiling for rule in rules}
    for rule in sorted(sized, key=lambda rule: (rule.rule["tile_px"], rule.tiling)):
        twins[rule.tiling] = first.setdefault(json.dumps(rule.rule | {"tile_px": None}, sort_keys=True), rule.tiling)
    return twins


def _part_as_cut(tiling: TilingRule) -> dict[str, Any]:
    parent = parent_of(tiling)
    return parent.rule | {"part": tiling.rule["part"]} if parent and "part" in tiling.rule else tiling.rule


def _cut_here(rule: Mapping[str, Any]) -> bool:
    """Whether tilebank itself made a tiling. Another tool's tile in pixels may be one of any size."""
    return "background" in rule or "patches" in rule


def chosen_from(parent: TilingRule, name: str, **how: Any) -> TilingRule:
    """The tiling of those of a parent's tiles that are chosen in some way."""
    return TilingRule(f"{parent.tiling}-{name}", {"parent": parent.tiling, "parent_rule": parent.rule, **how})


def parent_of(tiling: TilingRule) -> TilingRule | None:
    """The tiling that this one's tiles were chosen from, if any."""
    name, rule = tiling.rule.get("parent"), tiling.rule.get("parent_rule")
    return TilingRule(name, rule) if isinstance(name, str) and isinstance(rule, dict) else None


def root_of(tiling: TilingRule) -> TilingRule:
    """The tiling that laid the grid."""
    while parent := parent_of(tiling):
        tiling = parent
    return tiling


def ancestors(snapshot: Snapshot) -> dict[str, list[str]]:
    """For each tiling, its parent, that one's parent and so on, as far as the store has them."""
    rules = {rule.tiling: rule for rule in snapshot.find(TilingRule)}
    found: dict[str, list[str]] = {name: [] for name in rules}
    for name, rule in rules.items():
        while (parent := parent_of(rule)) and rules.get(parent.tiling) == parent:
            found[name].append(parent.tiling)
            rule = parent
    return found


def families(snapshot: Snapshot) -> dict[str, str]:
    """For each tiling, a name that it shares with all that pair with it by position."""
    first = first_twins(snapshot)
    return {name: first[[name, *above][-1]] for name, above in ancestors(snapshot).items()}


def rows_at(grid: NDArray, xy: NDArray) -> NDArray[np.intp] | None:
    """The rows of a stored grid that lie exactly at these positions, or None if it lacks any."""
    held, wanted = (positions[:, 1] + 1j * positions[:, 0] for positions in (grid, xy))  # which sort by (y, x)
    rows = held.searchsorted(wanted).clip(max=len(held) - 1)
    return rows if (held[rows] == wanted).all() else None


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
    """A tiling's rule. That of a joint name is its chosen tiling's, or else what its twins have in common."""
    names = names_in(name)
    records = sorted(snapshot.find(TilingRule, tiling=names), key=lambda record: (-_depth(record), record.tiling))
    rule = records[0].rule if records else {}
    return {term: value for term, value in rule.items() if len(names) == 1 or term != "tile_px"}


def _depth(tiling: TilingRule) -> int:
    parent = parent_of(tiling)
    return 1 + _depth(parent) if parent else 0
