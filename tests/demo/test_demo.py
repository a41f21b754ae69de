from tests.ingest.slides import make_slide
from tilebank.commands import demo


def test_the_demo_ends_in_a_report(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(demo, "MODELS", ("mean_rgb",))
    monkeypatch.setattr(demo, "COHORTS", {"synthetic": range(6), "synthetic_external": range(6, 10)})
    monkeypatch.setattr(demo, "STUDY", "fewest_cases = 2\nfolds = 2\n" + demo.STUDY.replace("12", "1"))
    printed, page = cli("demo", tmp_path).stdout, tmp_path / "study" / "report.html"
    assert page.as_uri() in printed.splitlines()[-1] and "data:image/jpeg" in page.read_text()


def test_the_demo_on_ones_own_slides_and_in_a_used_folder(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(demo, "MODELS", ("mean_rgb",))
    make_slide(tmp_path / "slides" / "mine.tif")
    assert "mine (6, 3) float16" in cli("demo", tmp_path / "demo", "--slides", tmp_path / "slides").stdout
    assert "holds other files" in cli("demo", tmp_path, status=1).stderr
