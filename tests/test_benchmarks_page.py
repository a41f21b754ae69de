from benchmarks import page, projections
from benchmarks.harness import ROOT
from benchmarks.paper_store import WIDTHS


def test_the_page_holds_every_benchmark_with_true_projections():
    modules = {path.stem.removeprefix("bench_") for path in ROOT.glob("benchmarks/bench_*.py")}
    assert modules == set(page.NAMES) == set(page.read())
    assert page.PAGE.read_text() == page.render(page.read())


def test_projections_use_the_widths_of_the_papers_models():
    assert sum(WIDTHS.values()) == projections.WIDTH
