import numpy as np
import polars as pl
import pytest
from matplotlib.colors import to_hex
from sklearn.metrics import roc_curve

from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.report import figures
from tilebank.evaluate.report.results import Predictions


@pytest.mark.parametrize("seed", range(5))
def test_the_roc_curve_is_scikit_learns_with_ties_too(seed):
    random = np.random.default_rng(seed)
    positive, scores = np.arange(40) % 3 == 0, random.random(40).round(seed)
    np.testing.assert_allclose(figures.roc(positive, scores), roc_curve(positive, scores, drop_intermediate=False)[:2])


def test_a_model_has_one_colour_in_all_figures_and_an_interval_may_be_lopsided():
    models, order = [f"m{number}" for number in range(22)], ["m9", "m2"]
    rows = {"cohort": "c", "patient_id": ["1", "2"], "seed": 0, "fold": 0, "label": ["a", "b"], "p_a": 0.5, "p_b": 0.5}
    scores = pl.DataFrame({"model": order, "value": 0.9, "low": [0.5, None], "high": [0.95, None], "panel": ""})
    sized = scores.with_columns(score="value", size=pl.lit("all"), task=pl.lit("t"), x=1)
    with figures.styled(models):
        drawn = [
            figures.dots(scores, "AUROC", order),
            figures.fit(dict.fromkeys(order, Predictions(pl.DataFrame(rows), Classes(("a", "b"), 0)))),
            figures.curves(sized, order, ["all"], "AUROC", "patients"),
            figures.scatters([({"r": np.nan, "tasks": "t", "against": "share"}, sized)], "AUROC"),
        ]
        colours = {model: to_hex(figures.mark(model)["color"]) for model in models}
    assert len(set(colours.values())) == len(models)
    for figure in drawn:
        assert [to_hex(line.get_color()) for line in figure.axes[0].lines[:2]] == [colours[name] for name in order]
    assert drawn[0].axes[0].collections[0].get_segments()[0].tolist() == [[0.5, 0], [0.95, 0]]


@pytest.mark.parametrize("models", [1, 6])
def test_rows_of_panels_leave_room_for_their_axes_and_titles(models):
    names = [f"m{number}" for number in range(models)]
    panels = pl.DataFrame({"panel": [f"a kind of task with a rather long name ({number})" for number in range(5)]})
    with figures.styled(names):
        figure = figures.dots(pl.DataFrame({"model": names, "value": 0.9}).join(panels, how="cross"), "AUROC", names)
        assert figure.axes[0].get_tightbbox().y0 > figure.axes[3].get_tightbbox().y1
