"""A share's selection, from the options given and from what it was made with.

The store remembers each selection under a keyed hash, and the share holds only that hash. So a share that was moved or
copied finds its own, and two copies part as soon as one is changed. Where the store has no record, the share itself
tells its cohorts, models and labels, and a second hash tells whether a condition is the one that it was made with.
"""

from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import polars as pl

from tilebank.errors import LedgerError, QueryError, StoreError, listing
from tilebank.exchange.options import ShareOptions
from tilebank.exchange.pseudonyms import has_site_tokens
from tilebank.names import as_list, identifier, split_names
from tilebank.output.progress import log
from tilebank.query.cohort import Cohort, select
from tilebank.query.engine.conditions import TileCondition
from tilebank.query.labels.sites import SITE
from tilebank.store.bank import Bank
from tilebank.store.maintain.mentions import reworded, without_forgotten
from tilebank.store.records import Column, Event, Selection
from tilebank.store.snapshot import Snapshot, keyed_hash

SELECTION, CONDITION, TILES = "selection", "condition", "tiles"  # a share's settings


class ShareRequest:
    """One call of `share`. An option that was left out is None, and `before` is None for a new share."""

    def __init__(self, bank: Bank, share: Snapshot | None, options: ShareOptions) -> None:
        cohort: Any = options.cohort
        self.bank = bank
        self.source = bank.snapshot
        self.settings = share.settings if share else {}
        self.listed = hasattr(cohort, "columns") or isinstance(cohort, Cohort)  # ids, which are not remembered
        self.cohort: Any = cohort if self.listed or cohort is None else split_names(cohort)
        self.models = sorted({self.source.model(name).model for name in split_names(options.model or ())}) or None
        self.where = options.where or None
        self.labels = None if options.labels is None else as_list(options.labels)
        self.key_file = str(Path(options.pseudonym_key).resolve()) if options.pseudonym_key else None
        self.pinned = self.source.version if bank.ref else None
        self.recalled = self._recall(share) if share else None
        self.before = self.recalled
        named = self.recalled is not None and self._names_again(self.recalled)
        self.anew = share is None or self.listed or bool(self.where)  # the condition is given by this call
        if self.recalled and self.recalled.pinned not in (None, self.pinned):
            self.before = replace(self.recalled, closed=True)
            self.anew |= not self.recalled.closed and (named or self.pinned is not None)
        # With no hash of its condition, a share is older than they are. Its first command is being run again.
        self.anew |= named and CONDITION not in self.settings

    def choose(self) -> tuple[Cohort, Selection]:
        """The slides that meet the selection, and the selection as far as this version of the store has its names."""
        source = self.source
        before = self.before or Selection("", sorted(source.origins), sorted(source.models), [])
        if self.cohort is None:
            chosen = select(source, source.origins.keys() & before.cohorts)
        else:
            chosen = select(source, self.cohort)
        wanted = replace(
            before,
            cohorts=chosen.catalog.cohorts,
            models=self.models or [name for name in before.models if name in source.models],
            where=_with_tiles_of(chosen, self.where or before.where),
            key_file=self.key_file or before.key_file,
            closed=before.closed and not self.anew,
        )
        try:
            chosen = chosen.where(wanted.where) if wanted.where else chosen
        except QueryError as error:
            if self.where:
                raise
            log.warning(f"The share's condition no longer runs. {error}")
            wanted = replace(wanted, closed=True)
        if self.labels is not None:
            names = {chosen.catalog.label(name) for name in self.labels}
            wanted = replace(wanted, labels=sorted(names & chosen.catalog.levels.keys()))
        if self.settings.get(TILES) and not chosen.tile_filter and not self.where:
            raise QueryError(
                "The share holds chosen tiles, and their condition is not known here or no longer runs, so only "
                "withdrawals were sent. Give --where again (`true` for all tiles)."
            )
        self._tell_of_others(wanted)
        return chosen, wanted

    def tile_mark(self, chosen: Cohort) -> dict[str, str]:
        """The setting by which a share says which condition chose its tiles, if that changes."""
        mark = chosen.tile_filter.mark if chosen.tile_filter else ""
        return {} if mark == self.settings.get(TILES, "") else {TILES: mark}

    def remember(self, wanted: Selection, vectors: pl.DataFrame) -> dict[str, str]:
        """Record the selection at home, where that can be written. Returns the settings by which the share names it."""
        # What was not named is fixed as it first went, so that nothing that the store gains later joins it.
        earlier = self.recalled or Selection("", sorted(set(vectors["cohort"])), sorted(set(vectors["model"])), [])
        selection = replace(
            earlier,
            cohorts=earlier.cohorts if self.cohort is None else wanted.cohorts,
            models=self.models or earlier.models,
            labels=wanted.labels,
            key_file=wanted.key_file,
        )
        settings = {}
        if self.anew:
            pinned = None if self.recalled and self.recalled.pinned is None and not earlier.closed else self.pinned
            selection = replace(selection, where=wanted.where, pinned=pinned, closed=self.listed)
            settings[CONDITION] = self._hash(CONDITION, ["listed"] if self.listed else [wanted.where, pinned])
        elif selection == self.recalled:
            return {}
        selection = replace(selection, name=self._hash(SELECTION, astuple(selection)[1:]))
        self._record(selection)
        return settings | {SELECTION: selection.name}

    def _names_again(self, earlier: Selection) -> bool:
        """Whether options are given, and none takes anything out: narrowing must be possible without widening."""
        labels = self.labels and [identifier(name) for name in self.labels]
        pairs = [(self.cohort, earlier.cohorts), (self.models, earlier.models), (labels, earlier.labels)]
        given = [(new, old) for new, old in pairs if new is not None]
        return not self.listed and bool(given) and all(set(new) >= set(old) for new, old in given)

    def _hash(self, name: str, value: Any) -> str:
        return keyed_hash(self.source.secret, name, value)

    def _recall(self, share: Snapshot) -> Selection:
        """The selection that a share was made with, as far as the store or the share itself can tell."""
        unnamed = {SITE} if has_site_tokens(share) else set()
        labels = sorted({column.name for column in share.find(Column)} - unnamed)
        held = Selection("", sorted(share.origins), sorted(share.models), labels, closed=True)
        selection = self.source.get(Selection, self.settings.get(SELECTION, "")) or held
        for pinned in (None, self.pinned):
            if self.settings.get(CONDITION) == self._hash(CONDITION, [self.where, pinned]):
                return replace(selection, where=self.where, pinned=pinned, closed=False)
        return selection

    def _tell_of_others(self, wanted: Selection) -> None:
        """Log the cohorts and models of the store that the share's selection leaves out."""
        if not self.before:
            return
        cohorts = sorted(self.source.origins.keys() - wanted.cohorts) if self.cohort is None else []
        models = sorted(self.source.models.keys() - wanted.models) if self.models is None else []
        if others := [*(f"cohort {name}" for name in cohorts), *(f"model {name}" for name in models)]:
            log.info(f"The share keeps its selection, which lacks {listing(others)}. Name them to add them.")

    def _record(self, selection: Selection) -> None:
        """Commit a selection to the store, without any forgotten id in its condition."""

        def change(latest: Snapshot) -> list[Event]:
            origins = [latest.origins[name] for name in selection.cohorts if name in latest.origins]
            record = reworded(selection, selection.where and without_forgotten(latest, selection.where, origins))
            return [] if latest.get(Selection, record.name) == record else [record]

        if self.source.is_share:  # it belongs to its sender, whose updates replace it
            return
        try:
            (Bank(self.bank.folder.root) if self.bank.ref else self.bank).commit(change, "share")
        except LedgerError:
            raise
        except (StoreError, OSError):
            if selection.where or selection.key_file:
                log.warning("The store is read-only, so give --where and --pseudonym-key again with each update.")


def _with_tiles_of(chosen: Cohort, where: str | None) -> str | None:
    """A condition together with that on a Cohort's tiles, which updates must keep to as well."""
    if chosen.tile_filter is None:
        return where
    own = chosen.tile_filter.condition
    return own.also(TileCondition(where, ())).text if where else own.text
