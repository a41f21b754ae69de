"""The small SQL tables, built from the ledger, and the types of their labels."""

import json
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import polars as pl

from tilebank.errors import QueryError, listing
from tilebank.names import BEFORE_UUID, NUMBER, identifier
from tilebank.query.engine.sql_text import code, column_words, words
from tilebank.query.labels.sample_kinds import SAMPLE_KIND, BuiltIn, built_in_columns, with_sample_kinds
from tilebank.query.labels.sites import SITE, from_barcodes, site_columns
from tilebank.store.records import Column, PatientLabels, Slide, SlideLabels, Vectors
from tilebank.store.snapshot import Snapshot

PATIENT = ["cohort", "patient_id"]
SLIDE = ["cohort", "slide_id"]
IDS = ["cohort", "patient_id", "slide_id"]
KEYS = {"patient": PATIENT, "slide": SLIDE}
RANKS = {"rank", "dense_rank", "percent_rank", "cume_dist", "ntile", "row_number"}
MINDS_MISSING = {"null", "nulls", "coalesce", "ifnull", "nvl", "nvl2"}
FEW_LABELS = 32
LONGEST_VALUE = 100_000  # of a derived label, so that labels cannot double each other without end


class Catalog:
    """The tables of some cohorts at one version. A label is a number where all its values in these are numbers."""

    def __init__(
        self, snapshot: Snapshot, cohorts: Collection[str] | None = None, columns: list[Column] | None = None
    ) -> None:
        self.snapshot = snapshot
        self.cohorts = sorted(snapshot.origins if cohorts is None else cohorts)
        self.own = pl.col("cohort").is_in(self.cohorts)
        labels = snapshot.labels() if columns is None else columns
        self.columns = [*labels, *site_columns(snapshot, labels), *built_in_columns(snapshot, labels)]
        self.levels = {column.name: column.level for column in self.columns}
        self._texts: dict[tuple[str, ...], pl.DataFrame] = {}

    def names(self, level: str) -> list[str]:
        """The labels that these cohorts have at a level."""
        return list(dict.fromkeys(c.name for c in self.columns if c.level == level and c.cohort in self.cohorts))

    def label(self, name: str) -> str:
        """A label's column, by either spelling of its name."""
        known = [name for level in ("patient", "slide", "tile") for name in self.names(level)]
        if identifier(name) not in known and f"{identifier(name)}_label" in known:  # it would have shadowed a column
            return f"{identifier(name)}_label"
        if identifier(name) not in (*known, *IDS, "mpp", "width", "height"):
            raise QueryError(
                f"Cohort {listing(self.cohorts)} has no label {name!r}. Its labels are: {listing(known, 30)}."
            )
        return identifier(name)

    def level(self, label: str) -> str:
        """Whether a label belongs to a `patient`, a `slide` or a `tile`."""
        name = self.label(label)
        return "patient" if name in PATIENT else self.levels.get(name, "slide")

    def of_slides(self, ids: pl.DataFrame, names: list[str], text: bool = False) -> pl.DataFrame:
        """These slides' ids with some patient and slide labels. With `text` the values are as they were typed."""
        rows = ids.join(self.all_slides, on=IDS, maintain_order="left")
        for level, key in KEYS.items():
            if text:
                values = self.text(level, [name for name in names if self.levels.get(name) == level])
                rows = rows.join(values, on=key, how="left", maintain_order="left")
            else:
                rows = self.with_labels(rows, level, names)
        return rows.select(*IDS, *(name for name in names if name not in IDS))

    @cached_property
    def all_slides(self) -> pl.DataFrame:
        return self.snapshot.table(Slide).filter(self.own).select(*IDS, "path", "mpp", "width", "height").sort(IDS)

    def patients(self, names: Collection[str] | None = None) -> pl.DataFrame:
        """The SQL table `patients`, with the labels among `names`, or all."""
        return self.with_labels(self.all_slides.select(PATIENT).unique(maintain_order=True), "patient", names)

    def slides(self, names: Collection[str] | None = None) -> pl.DataFrame:
        """The SQL table `slides`, with the labels among `names`, or all."""
        return self.with_labels(self.all_slides, "slide", names)

    def features(self) -> pl.DataFrame:
        """The SQL table `features`: a row for each slide, tiling and model."""
        dims = {name: model.dim for name, model in self.snapshot.models.items()}
        dim = pl.col("model").replace_strict(dims, return_dtype=pl.Int64)
        vectors = self.snapshot.table(Vectors).join(self.all_slides.select(IDS), on=SLIDE)
        precision = pl.col("data").str.json_path_match("$.provenance.precision")
        features = vectors.select(*IDS, "tiling", "model", tiles="rows", dim=dim, precision=precision)
        return features.sort(*IDS, "tiling", "model")

    def models(self) -> pl.DataFrame:
        """The SQL table `models`."""
        models = sorted(self.snapshot.models.items())
        rows = [(name, m.dim, m.dtype, json.dumps(m.recipe), m.licence) for name, m in models]
        return pl.DataFrame(rows, {"model": str, "dim": int, "dtype": str, "recipe": str, "licence": str}, orient="row")

    def with_labels(self, rows: pl.DataFrame, level: str, names: Collection[str] | None = None) -> pl.DataFrame:
        """`rows` with the labels of one level: those among `names`, or all."""
        asked = set(self.names(level) if names is None else names)
        wanted = self.names(level) if names is None else [n for n in self.levels if n in asked]
        wanted = [name for name in wanted if self.levels[name] == level]
        if not wanted:
            return rows
        absent = set(wanted) - set(self.names(level))  # these have no type, so they compare with anything
        labels = self._typed(self.text(level, wanted), wanted).with_columns(pl.lit(None).alias(name) for name in absent)
        return rows.join(labels, on=KEYS[level], how="left", maintain_order="left")

    def text(self, level: str, names: Iterable[str]) -> pl.DataFrame:
        """Labels as typed, derived ones included, with the ids that still wait for a slide."""
        if (key := (level, *names)) not in self._texts:
            self._texts[key] = self._text(level, list(key[1:]))
        return self._texts[key]

    def _text(self, level: str, names: list[str]) -> pl.DataFrame:
        frame = self._stored(level, names)
        derived = [c for c in self.columns if c.expression and c.name in names and c.cohort in self.cohorts]
        if not derived:
            return frame
        parts = [frame.filter(~pl.col("cohort").is_in([column.cohort for column in derived]))]
        for cohort in sorted({column.cohort for column in derived}):
            parts.append(self._derive(cohort, names)[level].select(frame.columns))
        return pl.concat(parts)

    def _typed(self, frame: pl.DataFrame, names: Collection[str]) -> pl.DataFrame:
        """Labels with their types. A barcode's site is text, even where it is `05`."""
        return typed(frame, [name for name in names if name != SITE or self._barcode_sites.is_empty()])

    @cached_property
    def _barcode_sites(self) -> pl.DataFrame:
        return from_barcodes(self.snapshot, self, self._loaded(self.levels[SITE], [SITE]))

    def _stored(self, level: str, names: list[str]) -> pl.DataFrame:
        """The labels that were loaded, and those that ids tell."""
        labels = self._loaded(level, names)
        if SITE in names and self.levels.get(SITE) == level and len(self._barcode_sites):
            labels = labels.update(self._barcode_sites, on=KEYS[level], how="full")
        return with_sample_kinds(self, labels) if level == "slide" and SAMPLE_KIND in names else labels

    def _loaded(self, level: str, names: list[str]) -> pl.DataFrame:
        records = self.snapshot.table(PatientLabels if level == "patient" else SlideLabels).filter(self.own)
        if level == "slide":  # the row of a bare TCGA barcode only waits for further scans, once one has its labels
            scans = self.all_slides.select(SLIDE)
            barcodes = scans.with_columns(pl.col("slide_id").str.extract(BEFORE_UUID)).join(scans, on=SLIDE, how="anti")
            records = records.join(barcodes, on=SLIDE, how="anti")
        if not names:
            return records.select(KEYS[level])
        labels = _decoded(records, KEYS[level], names)
        return self._with_inherited(labels, names) if level == "slide" else labels

    def _with_inherited(self, labels: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        """Slide labels in which a slide without a value has the one that a table gave its patient."""
        records = self.snapshot.table(PatientLabels).filter(self.own)
        records = records.filter(pl.col("data").str.contains_any([f"{json.dumps(name)}: " for name in names]))
        if records.is_empty():
            return labels
        given = self.all_slides.select(IDS).join(_decoded(records, PATIENT, names), on=PATIENT).drop("patient_id")
        return given.update(labels, on=SLIDE, how="full")

    def _derive(self, cohort: str, names: list[str]) -> dict[str, pl.DataFrame]:
        """Both levels' labels of one cohort, as text, after evaluating what `names` need."""
        own = {column.name: column for column in self.columns if column.cohort == cohort}
        order = in_order(own, names)
        slides = self.all_slides.filter(cohort=cohort)
        frames = {}
        for level, ids in (("patient", slides.select(PATIENT).unique()), ("slide", slides)):
            stored = self._stored(level, [name for name in order if self.levels[name] == level]).filter(cohort=cohort)
            frames[level] = ids.join(stored, on=KEYS[level], how="full", coalesce=True).sort(KEYS[level])
        for column in (own[name] for name in order if name in own and own[name].expression):
            tables = {level: self._typed(frame, set(order) & set(frame.columns)) for level, frame in frames.items()}
            if column.level == "slide":
                tables["slide"] = tables["slide"].join(tables["patient"], on=PATIENT, how="left", maintain_order="left")
            elif SITE in order and isinstance(own.get(SITE), BuiltIn) and self.levels[SITE] == "slide":
                sites = tables["slide"].select(*PATIENT, SITE).unique(PATIENT)  # another cohort gives it by slide
                tables["patient"] = tables["patient"].join(sites, on=PATIENT, how="left", maintain_order="left")
            values = _as_text(
                column, tables[column.level], [n for n in own if own[n].level in KEYS and n != column.name]
            )
            frames[column.level] = frames[column.level].with_columns(values.alias(column.name))
        return frames


def _decoded(records: pl.DataFrame, key: list[str], names: list[str]) -> pl.DataFrame:
    values = pl.Struct({"values": pl.Struct(dict.fromkeys(names, pl.String))})
    data = records["data"]
    if len(names) <= FEW_LABELS:  # finding them is far quicker than parsing a patient's thousands of others
        keys = "|".join(pl.escape_regex(json.dumps(name)) for name in names)
        pairs = data.str.extract_all(rf'[{{ ](?:{keys}): "(?:[^"\\]|\\.)*"')
        data = '{"values": {' + pairs.list.join(",").str.strip_prefix("{") + "}}"
    # As an expression, unnest would copy the whole struct's type for each field: gigabytes for 20,000 labels.
    labels = data.str.json_decode(values).struct.field("values").struct.unnest()
    return records.select(key).hstack(labels)


def typed(frame: pl.DataFrame, names: Collection[str]) -> pl.DataFrame:
    """Cast these text columns to integers or floats, where every value is one."""
    schema = frame.schema
    names = [name for name in names if schema[name] == pl.String]
    numbers = frame.select((_is_number(pl.col(name)).all() & (pl.col(name).count() > 0)) for name in names)
    names = [name for name in names if numbers[name].item()]
    whole = frame.select(pl.col(name).str.contains(r"^[+-]?[0-9]{1,18}$").all() for name in names)
    return frame.with_columns(pl.col(n).cast(pl.Int64 if whole[n].item() else pl.Float64) for n in names)


def _is_number(text: pl.Expr) -> pl.Expr:
    """Whether each text is a number. An integer too long to be held exactly is a code, and so is none."""
    return text.str.contains(NUMBER) & ~text.str.contains(r"^[+-]?[0-9]{19,}$")


def in_order(columns: dict[str, Column], names: list[str]) -> list[str]:
    """`names` and the labels that they are derived from, each after those that it needs."""
    needs: dict[str, set[str]] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in needs:
            expression = columns[name].expression if name in columns else None
            needs[name] = column_words(expression or "") & columns.keys()
            waiting += needs[name]
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise QueryError(f"A label cannot be derived from itself: {' <- '.join(error.args[1])}.") from None


def _as_text(column: Column, rows: pl.DataFrame, labels: list[str]) -> pl.Series:
    return evaluate(column, rows, labels).cast(pl.String)


def evaluate(column: Column, rows: pl.DataFrame, labels: list[str]) -> pl.Series:
    """A derived label's value for each row. A condition gives 1 or 0."""
    from tilebank.query.engine.session import SqlEngine  # DataFusion is slow to import

    query = f'select (\n{column.expression}\n) as value, "#" from {column.level}s'
    if "/" in code(query):  # or a ratio would be cut short in just those cohorts whose values are all whole
        rows = rows.cast({pl.Int64: pl.Float64})
    numbered = rows.with_row_index("#")
    used = words(query)
    if used & RANKS and "over" in used and not used & MINDS_MISSING:  # or missing values would rank highest
        numbered = numbered.drop_nulls(sorted(column_words(query) & set(rows.columns) & set(labels)))
    engine = SqlEngine({f"{column.level}s": numbered})
    engine.columns = {f"{column.level}s": [*KEYS.get(column.level, [*IDS, "x", "y"]), *labels]}
    try:
        result = engine.frame(query).sort("#")
    except QueryError as error:
        is_aggregate = re.search("GROUP BY|aggregate", str(error))
        hint = " To use an aggregate, write it as avg(x) over ()." if is_aggregate else ""
        raise QueryError(
            f"The label {column.name} of cohort {column.cohort} cannot be derived. {error}{hint} "
            "Correct or drop it with `tilebank derive`."
        ) from None
    values = result.to_series()
    if result.shape != (len(numbered), 2) or values.dtype.is_nested():
        raise QueryError(f"The label {column.name} must be one text or number for each {column.level}.")
    if values.dtype == pl.Duration:  # as a difference of dates is
        values = values.dt.total_days(fractional=True)
    if values.dtype.is_float():
        values = values.set(~values.is_finite().fill_null(True), None)
    if values.dtype == pl.Boolean:
        values = values.cast(pl.Int8)
    if values.dtype == pl.String and (values.str.len_chars() > LONGEST_VALUE).any():
        raise QueryError(
            f"The label {column.name} has a value of over {LONGEST_VALUE:,} characters. "
            "Correct or drop it with `tilebank derive`."
        )
    if len(numbered) < len(rows):
        return values.clear(len(rows)).scatter(numbered["#"], values)
    return values
