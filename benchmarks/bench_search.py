"""Similarity search

The 10 nearest tiles of other patients to a stored tile, among 1 million synthetic float16 vectors on 200 slides.
They are drawn as 40 tissue types with a decaying spectrum, plus a shift for each slide and noise in every dimension.
Times are medians of `store.similar` on an open store, against plain Lance's exact search of the same table.
Recall is against a NumPy search. The index is built beforehand.
"""

import statistics
import time

import lance
import numpy as np

import tilebank
from benchmarks.harness import SCRATCH, Figure, speedup

SLIDES, TILES, DIM, QUERIES = 200, 5000, 768, 40
XY = np.stack(np.divmod(np.arange(TILES), 100)[::-1], axis=1) * 256.0


def slide_vectors(number):
    shared, own = np.random.default_rng(0), np.random.default_rng([1, number])
    basis = shared.standard_normal((96, DIM), "f4") * np.arange(1, 97, dtype="f4")[:, None] ** -0.5
    types = shared.standard_normal((40, 96), "f4")
    mix = own.choice(40, TILES, p=own.dirichlet(np.full(40, 0.3)))
    latent = types[mix] + 0.4 * own.standard_normal(96, "f4") + 0.7 * own.standard_normal((TILES, 96), "f4")
    return (latent @ basis + 0.5 * own.standard_normal((TILES, DIM), "f4")).astype("f2")


def indexed_store():
    store = tilebank.open(SCRATCH / "search.bank", create=True)
    if not store.version:
        with store.batch():
            for n in range(SLIDES):
                ids = {"cohort": "c", "patient_id": f"p{n}", "slide_id": f"s{n}"}
                store.add(**ids, model="m", vectors=slide_vectors(n), xy=XY, tile_um=256)
    store.similar(model="m", slide="s0", index=True)
    return store


def run():
    store = indexed_store()
    random = np.random.default_rng(2)
    picks = list(zip(random.choice(SLIDES, QUERIES, replace=False), random.choice(TILES, QUERIES), strict=True))
    queries = np.stack([slide_vectors(n)[row] for n, row in picks]).astype("f4")

    table = lance.dataset(SCRATCH / "search.bank" / "tiles.lance")
    scores, fragments = np.empty((SLIDES, TILES, QUERIES), "f4"), {}
    for fragment in table.get_fragments():
        part = fragment.to_table(columns=["slide_id", "m"])
        vectors = part["m"].combine_chunks().flatten().to_numpy().reshape(TILES, DIM).astype("f4")
        fragments[n := int(part["slide_id"][0].as_py()[1:])] = fragment
        scores[n] = vectors @ queries.T / np.linalg.norm(vectors, axis=1)[:, None]

    ours, theirs, recalls = [], [], []
    for number, (n, row) in enumerate(picks):
        start = time.perf_counter()
        found = store.similar(model="m", slide=f"s{n}", at=XY[row])
        ours.append(time.perf_counter() - start)
        scores[n, :, number] = -np.inf
        best = np.argpartition(scores[:, :, number].ravel(), -10)[-10:]
        truth = {(f"s{at // TILES}", *XY[at % TILES]) for at in best}
        recalls.append(len(truth.intersection(found.select("slide_id", "x", "y").rows())) / 10)
        if number % 8 == 0:
            nearest = {"column": "m", "q": queries[number], "k": 10, "metric": "cosine", "use_index": False}
            others = [fragment for slide, fragment in fragments.items() if slide != n]
            start = time.perf_counter()
            table.scanner(
                ["slide_id", "x", "y", "_distance"], nearest=nearest, fragments=others, prefilter=True
            ).to_table()
            theirs.append(time.perf_counter() - start)
    work, recall = f"1 million tiles x {DIM}", statistics.mean(recalls)
    yield speedup(work, statistics.median(ours), "exact search", statistics.median(theirs), 20)
    yield Figure(f"recall@10, {QUERIES} queries", f"{recall:.3f}", goal="0.95", met=recall >= 0.95)
