"""The gene expression of spots, as the targets of a ridge probe."""

import numpy as np
import polars as pl

from tilebank.errors import InputError, listing
from tilebank.evaluate.experiment.samples import Rows, Samples
from tilebank.store import tilings
from tilebank.store.records import Vectors

EXPRESSION = "expression"


class Expression:
    """The stored counts of some samples. Where a section has several lists of genes, the longest serves."""

    def __init__(self, samples: Samples, wanted: list[str] | None) -> None:
        assert samples.tiles is not None
        self._samples, self._pieces, snapshot = samples, samples.tiles.pieces, samples.cohort.snapshot
        self._panels = {name: m.recipe["genes"] for name, m in snapshot.models.items() if "genes" in m.recipe}
        stored = snapshot.find(Vectors, tiling=tilings.names_in(samples.tiling), model=list(self._panels))
        stored.sort(key=lambda record: len(self._panels[record.model]))
        longest = {(record.cohort, record.slide_id, record.grid): record for record in stored}
        if lacking := [p.slide_id for p in self._pieces if (p.cohort, p.slide_id, p.grid) not in longest]:
            raise InputError(f"There is no expression for {listing(lacking)}. Ingest it with --spots and --counts.")
        self._records = [longest[piece.cohort, piece.slide_id, piece.grid] for piece in self._pieces]
        shared = set.intersection(*(set(self._panels[record.model]) for record in self._records))
        if absent := [gene for gene in wanted or () if gene not in shared]:
            raise InputError(f"Not every section has the genes {listing(absent)}. Take them off --genes.")
        self.genes = wanted or sorted(shared)
        if not self.genes:
            raise InputError("The sections have no gene in common. Select fewer with --where.")

    @property
    def hashes(self) -> pl.DataFrame:
        """The hash of each section's counts."""
        return pl.DataFrame({"content": [f"{record.model} {record.content}" for record in self._records]})

    def read(self) -> Rows:
        """log(1 + count), with a row for each sample and a column for each of `genes`."""
        blocks = []
        for piece, record in zip(self._pieces, self._records, strict=True):
            column = {gene: number for number, gene in enumerate(self._panels[record.model])}
            counts = self._samples.cohort.snapshot.read(record)[:, [column[gene] for gene in self.genes]]
            blocks.append(np.log1p(counts if piece.xy.rows is None else counts[piece.xy.rows]))
        return np.concatenate(blocks)[self._samples.tile_rows]
