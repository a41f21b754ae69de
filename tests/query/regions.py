"""A store whose tiles have regions, and the same facts as one plain table."""

import numpy as np
import polars as pl

import tilebank

TILES = 12


def with_regions(path, patients):
    """Only the tumour tiles tell `msi`. Slide 01b has no tumour, and patient 02 is not annotated."""
    store, random, parts = tilebank.open(path, create=True), np.random.default_rng(0), []
    for cohort, number in patients.items():
        for patient in range(number):
            for slide in "ab" if patient < 2 else "a":
                name = f"{patient:02}{slide}"
                regions = random.permutation(["tumor"] * 4 + ["stroma"] * 6 + [None] * 2).tolist()
                regions = {"01b": ["stroma"] * TILES, "02a": [None] * TILES}.get(name, regions)
                vectors = random.normal(size=(TILES, 4)).astype(np.float32)
                vectors[[region == "tumor" for region in regions], 0] += 4 * (patient % 2)
                xy = np.array([(256.0 * (n % 4), 256.0 * (n // 4)) for n in range(TILES)])
                labels = {"region": regions, "ink": random.random(TILES).round(2)}
                ids = {"cohort": cohort, "patient_id": name[:2], "slide_id": name}
                own = labels if cohort != "bare" else None
                store.add(vectors=vectors, xy=xy, model="m", tile_um=256, tile_labels=own, **ids)
                about = {"msi": ["MSS", "MSI"][patient % 2], "age": None if patient == 3 else 50 + 3 * patient}
                about |= {"seen": f"{20 + patient % 8}.03.2019", "stain": slide}
                columns = {"x": xy[:, 0], "y": xy[:, 1], "m": vectors} | labels
                parts.append(pl.DataFrame(ids | about | columns, schema_overrides={"age": int, "region": str}))
    truth = pl.concat(parts)
    for (cohort,), rows in truth.group_by("cohort"):
        store.add_labels(rows.select("patient_id", "msi", "age", "seen").unique(), cohort=cohort)
        store.add_labels(rows.select("slide_id", "stain").unique(), cohort=cohort)
    return store, truth


def store_again(store, rows, labelled=True):
    """Store one slide's rows of the table."""
    ids = rows["cohort", "patient_id", "slide_id"].row(0, named=True)
    labels = rows["region", "ink"] if labelled else None
    store.add(
        vectors=rows["m"].to_numpy(), xy=rows["x", "y"].to_numpy(), model="m", tile_um=256, tile_labels=labels, **ids
    )
