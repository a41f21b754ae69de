import gc
import logging
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

import tilebank
from tilebank.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# These take long or mostly wait. They start first, so that the workers end together.
LONG = {
    "test_browser.py",
    "test_clusters.py",
    "test_examples.py",
    "test_machine.py",
    "test_real_weights.py",
    "test_s3.py",
    "test_study.py",
    "test_unattended.py",
}
gc.set_threshold(50_000)  # or Python keeps searching the libraries' objects for cycles


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONG)


@pytest.fixture(scope="session")
def data():
    """The folder of real public files."""
    folder = Path(os.environ.get("TILEBANK_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set TILEBANK_TEST_DATA to the folder of real test files")
    return folder.resolve()


@pytest.fixture
def caplog(caplog, monkeypatch):
    """Also after a command has run in this process and taken over the logger."""
    log = logging.getLogger("tilebank")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, "tilebank")
    return caplog


@pytest.fixture
def no_rival(monkeypatch):
    """A damaged ledger is read again as often as ever, but without the pauses that let another writer finish."""
    monkeypatch.setattr("tilebank.store.ledger.table.back_off", lambda attempt: None)


@pytest.fixture
def store(tmp_path):
    return tilebank.open(tmp_path / "study.bank", create=True)


@pytest.fixture(scope="session")
def cli():
    """Run a command in this process, check its exit status, and return click's result."""

    def run(*arguments, status=0, input=None):
        result = CliRunner().invoke(main, [str(a) for a in arguments], input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
