"""Small stores, and ways to look into them that do not go through the query layer."""

import zlib
from pathlib import Path

import numpy as np
from lance.file import LanceFileReader

from tilebank.store.published.fragments import in_memory

RELEASED_STORE = Path(__file__).with_name("format1.tar.gz")


def vectors(name, rows=4, dim=6):
    """The same values for the same name, in any process."""
    return np.random.default_rng(zlib.crc32(name.encode())).normal(size=(rows, dim)).astype(np.float16)


def places(rows=4):
    return np.column_stack([np.arange(rows) * 256.0, np.zeros(rows)])


def add(store, slide, patient=None, model="m", cohort="c", **options):
    arrays = {"vectors": vectors(f"{slide}/{model}"), "xy": places(), "tile_um": 256} | options
    store.add(cohort=cohort, patient_id=patient or f"p-{slide}", slide_id=slide, model=model, **arrays)


def fill(store, slides, **options):
    with store.batch():
        for slide in slides:
            add(store, slide, **options)
    return store


def contents(store):
    return rows_of(in_memory(store.bank.snapshot))


def rows_of(dataset):
    """{(cohort, patient, slide, model): values}, through the ordinary Lance reader."""
    found = {}
    for row in sorted(dataset.to_table().to_pylist(), key=lambda row: (row["y"] or 0, row["x"] or 0)):
        for name, value in row.items():
            if isinstance(value, list):
                found.setdefault((row["cohort"], row["patient_id"], row["slide_id"], name), []).append(value)
    return found


def expected(*slides, model="m", cohort="c"):
    return {(cohort, f"p-{slide}", slide, model): vectors(f"{slide}/{model}").tolist() for slide in slides}


def traces(folder, *needles):
    """Which of these texts and float16 rows a byte search, or decoding every Lance file, finds."""
    found = set()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        raw, decoded = path.read_bytes(), ""
        if raw.endswith(b"LANC") and path.suffix != ".manifest":
            decoded = str(LanceFileReader(str(path)).read_all().to_table().to_pylist())
        for number, needle in enumerate(needles):
            text, pattern = (
                (needle, needle.encode()) if isinstance(needle, str) else (str(needle.tolist()), needle.tobytes())
            )
            if pattern in raw or text in decoded or text in str(path.relative_to(folder)):
                found.add(number)
    return found


def data_files(store):
    return {path.name: path.stat().st_size for path in Path(store.bank.folder.uri("files")).iterdir()}
