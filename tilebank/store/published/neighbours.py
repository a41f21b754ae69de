"""Nearest neighbours by cosine distance: through the published table's index where that is valid, else exactly."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import lance
import numpy as np
import polars as pl
import pyarrow as pa

from tilebank.errors import StoreError
from tilebank.output.progress import log, progress
from tilebank.parallel.pool import cpus
from tilebank.store.bank import Bank
from tilebank.store.io.clients import cause, require_reachable, watched
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.flat_arrays import LOCATION, TRIES, ArrayRef, damaged
from tilebank.store.io.permissions import permit_tree
from tilebank.store.io.stamps import Stamp
from tilebank.store.ledger.row_files import panics_as_errors
from tilebank.store.published import index_seal, table
from tilebank.store.published.fragments import in_memory
from tilebank.store.records import Grid, Vectors
from tilebank.store.snapshot import Snapshot

INDEX_FROM = 500_000  # tiles; below it an exact search takes a fraction of a second
SEARCHES_BEFORE_INDEX = 20  # building it takes as long as so many exact ones
UNINDEXED_SHARE = 0.1  # beyond it, the index is built again
TILES_PER_PARTITION = 2048
PROBED_SHARE = 0.03  # of the partitions, and at least 20
ROW = (1 << 32) - 1  # the low half of a row address; the high half is the fragment
CANDIDATES = 300  # at least; the index keeps one bit a value, so its best are ranked again by the stored vectors


Chosen = Callable[[int], np.ndarray]  # for the number of a grid, whether each of its tiles is searched

_FOUND = {"number": pl.UInt32, "row": pl.UInt32, "x": pl.Float64, "y": pl.Float64, "distance": pl.Float64}


class _VectorIndex(NamedTuple):
    """The published table's index of one model, and the grids that it is valid for."""

    dataset: Any
    covered: dict[int, int]  # the fragment of each grid that it serves
    segment: str = ""
    listing: Any = None  # of its files, when they were checked


class Searcher:
    """Searches one model's tiles at one version. It keeps the published table open, and with it the index."""

    def __init__(self, snapshot: Snapshot, model: str) -> None:
        self.snapshot, self.model = snapshot.at(snapshot.version), model  # a copy, so the cache can drop the original
        vectors = snapshot.table(Vectors).filter(model=model)
        vectors = vectors.select(*Grid.KEY, vectors="file", location=pl.struct(LOCATION))
        self.grids = snapshot.table(Grid).join(vectors, on=Grid.KEY).sort(Grid.KEY).with_row_index("number")
        self._rows = self.grids.rows(named=True)
        self.total = int(self.grids["rows"].sum())
        self.slow_searches = 0  # that an index would have served
        self._refs: dict[int, ArrayRef] = {}

    def locate(self, number: int) -> ArrayRef:
        """Where the vectors of one of `grids` lie."""
        if number not in self._refs:
            self._refs[number] = self.snapshot.locate(self._rows[number]["location"], self.model)
        return self._refs[number]

    def vectors(self, number: int, rows: Any = None) -> np.ndarray:
        """Some rows of one of `grids`, as float32."""
        return _read(self.locate(number), rows).astype(np.float32)

    def xy(self, number: int, rows: Any = None) -> np.ndarray:
        """The coordinates of some rows of one of `grids`."""
        return _read(self.snapshot.locate(self._rows[number]), rows)

    def fragments(self, dataset: Any) -> dict[int, int]:
        """The id of each grid's fragment in a published table, where that holds these very files."""
        field = dataset.lance_schema.field(self.model).id()
        found = {}
        numbers = {(grid["file"], grid["vectors"]): grid["number"] for grid in self._rows}
        for fragment in dataset.get_fragments():
            held = fragment.metadata
            files = (held.files[0].path, next((file.path for file in held.files if field in file.fields), None))
            if held.deletion_file is None and files in numbers:
                found[numbers[files]] = held.id
        return found

    @cached_property
    def _published(self) -> _VectorIndex:
        """The table's index, if it is ours and whole."""
        try:
            with panics_as_errors():
                return watched(self.snapshot.folder.root, self._open_index)
        except LANCE_ERRORS:  # the table is derived, and search can do without it
            return _VectorIndex(None, {})

    def _open_index(self) -> _VectorIndex:
        folder = self.snapshot.folder
        dataset = table.open_published(folder)
        indexes = [] if dataset is None else _indexes(dataset, self.model)
        if len(indexes) != 1 or len(indexes[0].segments) != 1 or _foreign(indexes):
            return _VectorIndex(None, {})
        [segment] = indexes[0].segments
        listing = index_seal.listing(folder, segment.uuid)
        sealed = index_seal.sealed_fragments(folder, segment.uuid)
        covered = {
            number: fragment
            for number, fragment in self.fragments(dataset).items()
            if fragment in segment.fragment_ids and sealed.get(fragment) == self._rows[number]["vectors"]
        }
        return _VectorIndex(dataset, covered, segment.uuid, listing)

    def reopen(self) -> None:
        """Have the next search open the published table anew."""
        vars(self).pop("_published", None)

    @property
    def wants_index(self) -> bool:
        """Whether an index should be built: too many tiles lack one, and the vectors suit it.

        One bit a value says too little about a narrow vector, and Lance packs the bits in whole bytes.
        """
        dim = self.snapshot.models[self.model].dim
        return dim >= 128 and dim % 8 == 0 and self.unindexed_share > UNINDEXED_SHARE

    @property
    def unindexed_share(self) -> float:
        indexed = sum(self._rows[number]["rows"] for number in self._published.covered)
        return 1 - indexed / self.total

    def nearest(
        self, query: np.ndarray, numbers: Sequence[int], k: int, exact: bool, chosen: Chosen | None = None
    ) -> pl.DataFrame:
        """The `number` of the grid, `row`, `x`, `y` and `distance` of the k nearest tiles in these grids."""
        query = (query / np.linalg.norm(query)).astype(np.float32)
        found = []
        try:
            with panics_as_errors():
                found = [] if exact else self._candidates(query, numbers, k, chosen)
        except LANCE_ERRORS as error:
            log.warning(f"The index cannot be read ({cause(error)}), so this search is exact.")
            self.reopen()
        if rest := [number for number in numbers if not found or number not in self._published.covered]:
            # Lance rounds the query to the stored type, so take a few more than k.
            if chosen or self.snapshot.folder.remote:
                found += self._compare_copies(query, rest, 2 * k + 10, chosen)
            else:
                found += self._compare(query, rest, 2 * k + 10)
        return self._ranked(query, found, k)

    def nearest_means(self, query: np.ndarray, numbers: Sequence[int], k: int, chosen: Chosen | None) -> pl.DataFrame:
        """The same for whole grids, by the mean of their vectors. They have no `row`, `x` or `y`."""

        def mean(number: int) -> np.ndarray:
            stored = self.locate(number).read()
            return np.asarray((stored[chosen(number)] if chosen else stored).mean(axis=0, dtype=np.float64))

        distances = _distances(np.array(list(_in_threads(mean, numbers))), query / np.linalg.norm(query))
        order = [at for at in np.argsort(distances, kind="stable")[:k] if distances[at] >= 0]
        return pl.DataFrame([(numbers[at], None, None, None, distances[at]) for at in order], _FOUND, orient="row")

    def _compare(self, query: np.ndarray, numbers: list[int], k: int) -> list[tuple[int, int]]:
        """The nearest tiles by Lance's scan, which checks nothing: the files must be sound before it, and stay so."""
        refs = [self.locate(number) for number in numbers]
        for _ in range(TRIES):
            stamps = _checked(refs)
            try:
                addresses = self._scan(in_memory(self.snapshot, self.grids[numbers], [self.model]), query, k).tolist()
            except LANCE_ERRORS as error:
                _checked([*refs, *(self.snapshot.locate(self._rows[number]) for number in numbers)])
                raise StoreError(f"Cannot search {self.model} ({cause(error)}). Run `tilebank verify`.") from None
            changed = [ref for ref, was in zip(refs, stamps, strict=True) if not was or ref.sound_stamp() != was]
            if not changed:
                return [(numbers[address >> 32], address & ROW) for address in addresses]
        raise damaged(changed[0].uri, changed[0].slide)

    def _compare_copies(
        self, query: np.ndarray, numbers: list[int], k: int, chosen: Chosen | None
    ) -> list[tuple[int, int]]:
        """The nearest of chosen tiles, or on S3, from copies in memory: there, only those can be checked."""

        def nearest_rows(number: int) -> list[tuple[float, int, int]]:
            stored = self.locate(number).read()
            rows = np.flatnonzero(chosen(number)) if chosen else np.arange(len(stored))
            blocks = (stored[rows[at : at + 4096]].astype(np.float32) for at in range(0, len(rows), 4096))
            distances = np.concatenate([_distances(block, query) for block in blocks])
            return [(distances[at], number, int(rows[at])) for at in np.argsort(distances)[:k] if distances[at] >= 0]

        best: list[tuple[float, int, int]] = []
        for rows in _in_threads(nearest_rows, numbers):
            best = sorted(best + rows)[:k]
        return [(number, row) for _, number, row in best]

    def _candidates(
        self, query: np.ndarray, numbers: Sequence[int], k: int, chosen: Chosen | None
    ) -> list[tuple[int, int]]:
        """What the index proposes among the grids that it covers. Nothing, if they are better searched exactly."""
        dataset, covered, segment, listing = self._published
        allowed = {covered[number]: number for number in numbers if number in covered}
        sizes = (chosen(number).sum() if chosen else self._rows[number]["rows"] for number in allowed.values())
        share = sum(sizes) / self.total
        if share <= PROBED_SHARE:
            return []
        if index_seal.listing(self.snapshot.folder, segment) != listing:
            self.reopen()
            return []
        # The fewer tiles are allowed, the further the nearest of them lie, and the more partitions must be probed.
        probes = math.ceil(max(20, PROBED_SHARE * self.total / TILES_PER_PARTITION) / share)
        wanted = max(CANDIDATES, 10 * k)
        asked = math.ceil(4 * wanted / share)
        # Lance's own filter lists every allowed row first. Asking for more and sifting them gives the same, far sooner.
        while True:
            addresses = self._scan(dataset, query, asked, probes)
            passed = np.isin(addresses >> 32, list(allowed))
            if chosen:
                for fragment in np.unique(addresses[passed] >> 32).tolist():
                    own = addresses >> 32 == fragment
                    passed[own] = chosen(allowed[fragment])[addresses[own] & ROW]
            kept = addresses[passed][:wanted].tolist()
            if len(kept) == wanted or len(addresses) < asked:
                return [(allowed[address >> 32], address & ROW) for address in kept] if len(kept) >= k else []
            asked *= 8

    def _scan(self, dataset: Any, query: np.ndarray, k: int, probes: int | None = None) -> np.ndarray:
        """Row addresses, nearest first. With `probes`, only of indexed rows."""
        nearest = {"column": self.model, "q": query, "k": k, "metric": "cosine", "nprobes": probes}
        scanner = dataset.scanner(["_distance"], nearest=nearest, with_row_id=True, fast_search=bool(probes))
        return np.asarray(watched(self.snapshot.folder.root, scanner.to_table)["_rowid"]).astype(np.int64)

    def _ranked(self, query: np.ndarray, found: list[tuple[int, int]], k: int) -> pl.DataFrame:
        """The k nearest of the (grid, row) pairs found, by their stored vectors."""
        by_grid: dict[int, list[int]] = {}
        for number, row in sorted(found):
            by_grid.setdefault(number, []).append(row)
        _checked([self.locate(number) for number in by_grid])
        vectors = np.concatenate([np.empty((0, len(query))), *(self.vectors(*item) for item in by_grid.items())])
        distances = _distances(vectors, query)
        tiles = sorted(found)
        order = [at for at in np.argsort(distances, kind="stable")[:k] if distances[at] >= 0]
        rows = [(*tiles[at], *self.xy(tiles[at][0], [tiles[at][1]])[0], distances[at]) for at in order]
        return pl.DataFrame(rows, _FOUND, orient="row", nan_to_null=True).fill_nan(None)


_searchers: WeakKeyDictionary[Snapshot, dict[str, Searcher]] = WeakKeyDictionary()


def searcher(snapshot: Snapshot, model: str) -> Searcher:
    """The cached `Searcher` of a model at this version."""
    known = _searchers.setdefault(snapshot, {})
    if model not in known:
        known[model] = Searcher(snapshot, model)
    return known[model]


def build_index(bank: Bank, model: str) -> None:
    """Index a model's tiles in the published table, in place of the index that an earlier search built.

    Lance measures float16 distances one value at a time, so the tiles are partitioned here, with BLAS. Building the
    whole index that way takes as long as Lance needs to add a tenth to it.
    """
    try:
        with panics_as_errors():
            _build_index(bank, model)
    except LANCE_ERRORS as error:
        require_reachable(bank.folder.root, error)
        raise StoreError(f"Cannot index {model} ({cause(error)}).") from error
    finally:
        permit_tree(bank.folder, table.TABLE)


def _build_index(bank: Bank, model: str) -> None:
    dataset = table.open_for_uploads(bank.folder, table.publish(bank).version)
    if names := _foreign(_indexes(dataset, model)):
        raise StoreError(f"{model} has an index of your own, {names[0]}. Drop it, and `similar` builds one for itself.")
    tiles = Searcher(bank.snapshot, model)
    total = tiles.total
    log.info(f"Indexing {total:,} {model} tiles for this and later searches. --exact does without an index.")
    centres = _centres(tiles, total)
    addresses = []
    partitions = []
    fragments = tiles.fragments(dataset)
    for number, fragment in progress(fragments.items(), unit="slide"):
        partitions.append(_closest(tiles.vectors(number), centres).astype(np.uint32))
        addresses.append(np.arange(len(partitions[-1]), dtype=np.uint64) + (fragment << 32))
    assigned = pa.table({"row_id": np.concatenate(addresses), "partition": np.concatenate(partitions)})
    with tempfile.TemporaryDirectory() as scratch:
        lance.write_dataset(assigned, scratch, max_rows_per_file=total)
        for index in _indexes(dataset, model):
            dataset.drop_index(index.name)
        create = partial(
            dataset.create_index,
            model,
            "IVF_RQ",
            name=f"{model}_{total}",  # `table.rebuild` knows our indexes by this form
            metric="cosine",
            num_bits=1,
            num_partitions=len(centres),
            ivf_centroids=centres.astype(bank.snapshot.models[model].dtype),
            precomputed_partition_dataset=scratch,
        )
        watched(bank.folder.root, create)
    [segment] = next(index for index in _indexes(dataset, model) if not _foreign([index])).segments
    held = {fragment: tiles.grids["vectors"][number] for number, fragment in fragments.items()}
    index_seal.seal(bank.folder, segment.uuid, held)


def _indexes(dataset: Any, model: str) -> list[Any]:
    return [index for index in dataset.describe_indices() if index.field_names == [model]]


def _foreign(indexes: list[Any]) -> list[str]:
    """The names of a user's own indexes. Their metric and recall are unknown, so they are neither used nor replaced."""
    return [index.name for index in indexes if not re.fullmatch(rf"{index.field_names[0]}_\d+", index.name)]


def _closest(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The nearest centre to each vector's direction."""
    offsets = (centres**2).sum(axis=1) / 2
    blocks = (_unit(vectors[at : at + 4096]) for at in range(0, len(vectors), 4096))
    return np.concatenate([(block @ centres.T - offsets).argmax(axis=1) for block in blocks])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))


def _centres(tiles: Searcher, total: int) -> np.ndarray:
    """The centres of the index's partitions, by k-means on a sample of directions."""
    random = np.random.default_rng(0)
    partitions = min(max(total // TILES_PER_PARTITION, 1), 4096)
    share = min(1, 64 * partitions / total)
    sample = np.concatenate(
        [
            tiles.vectors(number, np.sort(random.choice(rows, math.ceil(rows * share), replace=False)))
            for number, rows in tiles.grids.select("number", "rows").rows()
        ]
    )
    sample = _unit(sample)
    centres = sample[random.choice(len(sample), partitions, replace=False)]
    for _ in range(8):
        closest = _closest(sample, centres)
        for partition in np.unique(closest):
            centres[partition] = sample[closest == partition].mean(axis=0)
    return centres


def _distances(vectors: np.ndarray, query: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a vector of zeros has no direction
        return np.asarray(np.clip(1 - vectors @ query / np.linalg.norm(vectors, axis=1), 0, 2))


def _read(ref: ArrayRef, rows: Any) -> np.ndarray:
    return ref.read() if rows is None else ref.read_rows(rows)


def _checked(refs: list[ArrayRef]) -> list[Stamp | None]:
    """Check these files in threads. Returns their `sound_stamp`."""
    stamps = [ref.sound_stamp() for ref in refs]
    if all(stamps):
        return stamps
    list(_in_threads(ArrayRef.check, [ref for ref, stamp in zip(refs, stamps, strict=True) if not stamp]))
    return [ref.sound_stamp() for ref in refs]


def _in_threads(work: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    with ThreadPoolExecutor(min(cpus(), 8)) as pool:
        try:
            results = pool.map(work, items)
        except RuntimeError:  # no pool starts once the main thread has ended
            results = map(work, items)
        yield from results
