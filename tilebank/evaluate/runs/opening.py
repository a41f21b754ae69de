"""Opening the run in a folder, whichever command wrote it."""

from pathlib import Path

from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.folders import RECORD, DamagedRunError, RunRecord
from tilebank.evaluate.runs.probe_run import ProbeRun
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.evaluate.runs.training_run import Run


def run_of(folder: Path, record: RunRecord) -> RunFolder:
    """The run that a record describes."""
    if record["kind"] not in (Run.kind, ProbeRun.kind):
        raise DamagedRunError.of(folder / RECORD, "it is of neither `train` nor `probe`")
    return Run(folder, record) if record["kind"] == Run.kind else ProbeRun(folder, record)


def finished_run(folder: Path, marker: str) -> RunFolder:
    """A run that a study has finished, and has marked with this file."""
    if not (folder / RECORD).exists():
        raise DamagedRunError.of(folder / RECORD, "it is missing")
    run = run_of(folder, folders.read_record(folder))
    if not run.is_complete or (folders.is_hashed(run.record) and run.record.get("marker") != marker):
        raise DamagedRunError.of(folder / RECORD, "it is not of the run that the study finished here")
    return run
