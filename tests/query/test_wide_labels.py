import json
import random

import numpy as np
import polars as pl

import tilebank


def test_a_few_labels_are_found_among_many_whatever_their_values_hold(tmp_path):
    draw, store = random.Random(0), tilebank.open(tmp_path / "s.bank", create=True)
    names, ids = ["a", "ba", "a_b", "values", *(f"g{n}" for n in range(40))], [f"p{n}" for n in range(30)]
    pieces = ['"', "\\", "{", "}", ", ", "é", "\n", json.dumps({"a": "no"}), ' "ba": "no"']

    def value():
        return None if draw.random() < 0.3 else f"x{''.join(draw.choices(pieces, k=3))}{draw.choice(pieces[:4])}"

    table = pl.DataFrame({"patient_id": ids, **{name: [value() for _ in ids] for name in names}}).sort("patient_id")
    with store.batch():
        for name in ids:
            store.add(cohort="c", patient_id=name, slide_id=name, model="m", vectors=np.ones((1, 2), np.float32))
    store.labels(table, cohort="c")
    for chosen in names, ["a"], ["a_b", "g39", "ba"], ["values", "a"]:
        found = store.cohort("c").labels(*chosen, text=True).sort("patient_id")
        assert found.select(chosen).equals(table.select(chosen))
