import pytest


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEBANK_WEIGHTS", str(tmp_path / "weights"))
    monkeypatch.setattr("tilebank.models.weights.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the code would have slept for."""
    slept = []
    monkeypatch.setattr("time.sleep", slept.append)
    return slept
