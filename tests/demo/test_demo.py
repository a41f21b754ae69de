import polars as pl

from tests.ingest.slides import make_slide
from tilebank.commands import demo
from tilebank.demo import cohorts


def test_the_demo_finds_the_planted_tumour_and_offers_the_explorer(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(demo, "MODELS", ("mean_rgb",))
    monkeypatch.setattr(cohorts, "PATIENTS", 8)
    result, page = cli("demo", tmp_path), tmp_path / "run" / "report.html"
    assert page.as_uri() in result.stdout and "data:image/jpeg" in page.read_text()
    assert "the site alone scores" in result.stderr
    assert result.stdout.splitlines()[-1].startswith("$ tilebank explore ")
    found, planted = (pl.read_csv(tmp_path / "maps" / f"P01.{name}.csv") for name in ("run", "region_tumour"))
    assert found.join(planted, ["x", "y"]).top_k(3, by="evidence_tumour")["region_tumour"].min() > 0.5


def test_the_demo_on_ones_own_slides_and_in_a_used_folder(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(demo, "MODELS", ("mean_rgb",))
    make_slide(tmp_path / "slides" / "mine.tif")
    assert "mine (6, 3) float16" in cli("demo", tmp_path / "demo", "--slides", tmp_path / "slides").stdout
    (tmp_path / "slides" / "broken.svs").write_bytes(b"no slide")
    partly = cli("demo", tmp_path / "demo", "--slides", tmp_path / "slides", status=1)
    assert "tilebank explore" in partly.stdout and "broken" in partly.stderr.splitlines()[-1]
    assert "holds other files" in cli("demo", tmp_path, status=1).stderr
