"""Which patients are one person, in one cohort or across several."""

import hashlib
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import count, listing
from tilebank.names import person
from tilebank.output.progress import log
from tilebank.query.labels.catalog import IDS, KEYS, PATIENT, Catalog
from tilebank.store.records import Slide
from tilebank.store.snapshot import Snapshot

PERSON_LABEL = "person_id"  # patients with one value of this label are one person
PERSON_TOKEN = "person:"  # starts the token by which a pseudonymised slide tells its person

_known_links: WeakKeyDictionary[Snapshot, pl.DataFrame] = WeakKeyDictionary()
_known_people: WeakKeyDictionary[Snapshot, pl.DataFrame] = WeakKeyDictionary()


def person_key(rows: pl.DataFrame, snapshot: Snapshot | None = None) -> pl.Series:
    """For each row's cohort and patient_id, a text that is equal for one person.

    Barcodes and UUIDs tell by themselves. The store adds what its slides' names, `person_id` and shares' tokens say.
    """
    patients = rows.select(PATIENT).cast(pl.String)
    named = _people_named(patients["patient_id"])
    if snapshot is not None:
        named = patients.join(_people(snapshot), on=PATIENT, how="left", maintain_order="left")["person"].fill_null(
            named
        )
    return patients.select(person=pl.coalesce(named, pl.struct(PATIENT).struct.json_encode())).to_series()


def aliases(snapshot: Snapshot, cohort: str, patient_id: str) -> pl.DataFrame:
    """A stored patient, and all others who are the same person."""
    own = pl.DataFrame({"cohort": [cohort], "patient_id": [patient_id]})
    known = _people(snapshot)
    return pl.concat([own, known.join(known.join(own, on=PATIENT), on="person", how="semi").select(PATIENT)])


def named_links(slides: pl.DataFrame) -> pl.DataFrame:
    """A row for each patient and each barcode or UUID in their id or their slides' ids, which is their `link`."""
    found = (slides.select(*PATIENT, link=_people_named(slides[name])) for name in ("patient_id", "slide_id"))
    return pl.concat(found).drop_nulls().unique()


def same_people(snapshot: Snapshot, slides: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
    """The patients of these slides, each beside the further columns of every row of `others` whose `link` is theirs."""
    people = links(snapshot).join(_people(snapshot), on=PATIENT).select("link", "person").unique()
    found = others.drop(PATIENT, strict=False).join(people, on="link").drop("link").unique()
    return slides.select(PATIENT).unique().join(_people(snapshot), on=PATIENT).join(found, on="person").drop("person")


def hashed_links(snapshot: Snapshot, slides: pl.DataFrame) -> pl.DataFrame:
    """Hashes of the links to these slides' people that their ids do not show, by which another store can know them."""
    everyone = links(snapshot).join(_people(snapshot), on=PATIENT).select("link", "person").unique()
    own = slides.select(PATIENT).unique().join(_people(snapshot), on=PATIENT).join(everyone, on="person")
    own = own.join(named_links(slides), on=[*PATIENT, "link"], how="anti")
    return own.select(*PATIENT, link_hash=_hashes(own["link"])).sort(pl.all())


def unhashed_links(snapshot: Snapshot, hashed: pl.DataFrame) -> pl.DataFrame:
    """The rows of `hashed_links` whose `link` this store has too."""
    here = links(snapshot)["link"].unique()
    return hashed.join(pl.DataFrame({"link": here, "link_hash": _hashes(here)}), on="link_hash").drop("link_hash")


def _hashes(texts: pl.Series) -> pl.Series:
    return pl.Series([hashlib.blake2b(text.encode(), digest_size=12).hexdigest() for text in texts], dtype=pl.String)


def links(snapshot: Snapshot) -> pl.DataFrame:
    """A row for each patient and each `link` that names their person in every cohort."""
    if snapshot not in _known_links:
        slides = snapshot.table(Slide)
        found = [named_links(slides)]
        shared = slides.filter(pl.col("data").str.contains(f'"{PERSON_TOKEN}', literal=True))
        listed = pl.col("data").str.json_decode(pl.Struct({"tokens": pl.List(pl.String)})).struct.field("tokens")
        tokens = shared.select(*PATIENT, link=listed).explode("link")
        found.append(tokens.filter(pl.col("link").str.starts_with(PERSON_TOKEN)))
        catalog = Catalog(snapshot)
        if catalog.levels.get(PERSON_LABEL) in KEYS:
            given = catalog.of_slides(slides.select(IDS), [PERSON_LABEL], text=True)
            link = _people_named(given[PERSON_LABEL]).fill_null(f"{PERSON_LABEL}=" + given[PERSON_LABEL])
            found.append(given.select(*PATIENT, link=link))
        _known_links[snapshot] = pl.concat(found).drop_nulls().unique().sort(*PATIENT, "link")
    return _known_links[snapshot]


def connect(patients: pl.DataFrame, links: Iterable[pl.DataFrame]) -> NDArray[np.int64]:
    """A group number for each patient, equal for those whom a chain of equal `link` values joins."""
    parent = list(range(len(patients)))

    def root(node: int) -> int:
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    numbered = patients.select(PATIENT).with_row_index("number")
    for frame in links:
        joined = frame.drop_nulls("link").filter(pl.col("link").is_duplicated()).join(numbered, on=PATIENT)
        for first, *others in joined.group_by("link").agg("number")["number"].to_list():
            for other in others:
                low, high = sorted((root(first), root(other)))
                parent[high] = low
    return np.unique(np.array([root(node) for node in range(len(parent))], np.int64), return_inverse=True)[1]


def namesakes(snapshot: Snapshot, patients: pl.DataFrame) -> pl.DataFrame:
    """The patients who have the id of another cohort's patient, and are not known to be that person."""
    patients = patients.select(PATIENT).unique().filter(pl.col("patient_id").is_duplicated())
    if patients.is_empty():
        return patients
    linked = links(snapshot).filter(pl.col("link").str.starts_with(f"{PERSON_LABEL}="))
    told_apart = patients.join(linked, on=PATIENT, how="anti")["patient_id"]  # the label speaks for the others
    people = patients.with_columns(person_key(patients, snapshot)).filter(pl.col("patient_id").is_in(set(told_apart)))
    return people.filter(pl.col("person").n_unique().over("patient_id") > 1).select(PATIENT).sort(PATIENT)


def warn_of_namesakes(snapshot: Snapshot, patients: pl.DataFrame) -> None:
    if len(found := namesakes(snapshot, patients)):
        ids = found["patient_id"].unique().sort()
        log.warning(
            f"The cohorts {listing(found['cohort'].unique().sort())} have {count(len(ids), 'patient id')} in common "
            f"({listing(ids)}), taken for different people. If they are the same, give them one value of the label "
            f"{PERSON_LABEL}: `tilebank derive STORE {PERSON_LABEL} patient_id --cohort A+B`."
        )


def _people(snapshot: Snapshot) -> pl.DataFrame:
    """The `person` of each patient who has a link: the first of all the links that lead to them."""
    if snapshot not in _known_people:
        patients = links(snapshot).group_by(PATIENT, maintain_order=True).agg(person=pl.col("link").min())
        patients = patients.with_columns(group=connect(patients, [links(snapshot)]))
        _known_people[snapshot] = patients.select(*PATIENT, pl.col("person").min().over("group"))
    return _known_people[snapshot]


def _people_named(ids: pl.Series) -> pl.Series:
    named = {each: who for each in ids.drop_nulls().unique().to_list() if (who := person(each))}
    return ids.replace_strict(named, default=None, return_dtype=pl.String).cast(pl.String)
