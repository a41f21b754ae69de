"""The slide column `sample_kind`: tumor, normal or control, as a barcode or a sample sheet says. It is never stored."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import polars as pl

from tilebank.names import SAMPLE_CODE
from tilebank.store.records import Column
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.labels import with_dependents

SAMPLE_KIND = "sample_kind"
TUMOR, NORMAL, CONTROL = "tumor", "normal", "control"
# The columns of the GDC's sample sheets and biospecimen tables, and of CPTAC's slide lists.
STATING_LABELS = ("sample_type", "tissue_type", "samples_sample_type", "samples_tissue_type", "specimen_type")

_BY_CODE = {f"{code:02}": (TUMOR, NORMAL, CONTROL)[code // 10] for code in range(1, 30)}
_BESIDE_A_TUMOR = re.compile(r"\b(non ?tumou?r(al|ous)?|non ?neoplastic|tumou?r adjacent( normal)?)\b")
_WORDS = {
    TUMOR: re.compile(r"\b(tumou?r|cancer|metastatic|metastasis|primary|malignant)\b"),
    NORMAL: re.compile(r"\b(normal(?! like)|nat)\b"),
    CONTROL: re.compile(r"(?<!normal )\bcontrol\b"),
}


class LabelSource(Protocol):
    """What is read here of a `Catalog`, which in turn serves this column."""

    cohorts: list[str]
    columns: list[Column]
    levels: dict[str, str]

    @property
    def all_slides(self) -> pl.DataFrame: ...

    def text(self, level: str, names: Iterable[str]) -> pl.DataFrame: ...


@dataclass(frozen=True)
class BuiltIn(Column):
    """Stands for `sample_kind` or `site` among the labels of a cohort."""


def is_built_in(column: Column, name: str) -> bool:
    return isinstance(column, BuiltIn) and column.name == name


def built_in_columns(snapshot: Snapshot, labels: list[Column]) -> list[Column]:
    """A `sample_kind` column for each cohort, except where a label or a model has taken the name."""
    namesakes = [column for column in labels if column.name == SAMPLE_KIND]
    if SAMPLE_KIND in snapshot.models or any(column.level != "slide" for column in namesakes):
        return []
    cohorts = snapshot.origins.keys() - {column.cohort for column in namesakes}
    return [BuiltIn(cohort, SAMPLE_KIND, "slide") for cohort in sorted(cohorts)]


def kind_in_words(text: str) -> str | None:
    """The kind that a text names: `normal` for `Solid Tissue Normal`. None if it names no kind, or two."""
    plain = _BESIDE_A_TUMOR.sub(NORMAL, re.sub(r"[\W_]+", " ", text.lower()))
    kinds = [kind for kind, words in _WORDS.items() if words.search(plain)]
    return kinds[0] if len(kinds) == 1 else None


def stated_kinds(catalog: LabelSource, label: str) -> pl.Series:
    """The kind that a label of patients or slides names, for each of `catalog.all_slides`."""
    values = catalog.text(catalog.levels[label], [label])
    key = [name for name in values.columns if name != label]
    texts = catalog.all_slides.select(key).join(values, on=key, how="left", maintain_order="left")[label]
    kinds = {text: kind_in_words(text) for text in texts.drop_nulls().unique()}
    return texts.replace_strict(kinds, default=None, return_dtype=pl.String).cast(pl.String)


def stating_labels(catalog: LabelSource) -> list[str]:
    """The labels of these cohorts that `sample_kind` is read from. One that is derived from it is none of them."""
    own = [column for column in catalog.columns if column.cohort in catalog.cohorts and column.level != "tile"]
    if not (found := {column.name for column in own}.intersection(STATING_LABELS)):
        return []
    circular = {name for _, name in with_dependents({c.key for c in own if is_built_in(c, SAMPLE_KIND)}, own)}
    return [name for name in STATING_LABELS if name in found - circular]


def sample_kinds(catalog: LabelSource) -> pl.Series:
    """The kind of each of `catalog.all_slides`: its barcode's, or else the first that a label states."""
    codes = catalog.all_slides["slide_id"].str.extract(SAMPLE_CODE)
    kinds = codes.replace_strict(_BY_CODE, default=None, return_dtype=pl.String).cast(pl.String)
    for label in stating_labels(catalog):
        kinds = kinds.fill_null(stated_kinds(catalog, label))
    return kinds.alias(SAMPLE_KIND)


def with_sample_kinds(catalog: LabelSource, labels: pl.DataFrame) -> pl.DataFrame:
    """Stored slide labels, with `sample_kind` filled in for the cohorts that have no label of that name."""
    cohorts = [column.cohort for column in catalog.columns if is_built_in(column, SAMPLE_KIND)]
    if not cohorts:
        return labels
    key = ["cohort", "slide_id"]
    kinds = catalog.all_slides.select(*key, sample_kinds(catalog)).filter(pl.col("cohort").is_in(cohorts))
    return labels.update(kinds.drop_nulls(), on=key, how="full")
