"""`forget`, and the runs that used the patient."""

from dataclasses import dataclass, field
from pathlib import Path

from tilebank.errors import InputError, UsageError, count
from tilebank.evaluate.options import ForgetOptions
from tilebank.evaluate.runs.mentions import RunMention, RunSearch, Withdrawn
from tilebank.names import as_list, as_paths, cohort_name, person
from tilebank.options import takes
from tilebank.store.bank import Bank
from tilebank.store.maintain import forget as erasure
from tilebank.store.snapshot import Snapshot


@dataclass(frozen=True, kw_only=True)
class RunsReceipt(erasure.Receipt):
    """A receipt, with what was found in the folders that were `searched`."""

    searched: list[Path] = field(default_factory=list)
    runs: list[RunMention] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)  # damaged or locked, so they may name the patient too

    def __str__(self) -> str:
        lines = [super().__str__()]
        places = ", ".join(map(str, self.searched))
        if self.runs:
            lines.append(f"{count(len(self.runs), 'run folder')} in {places} used or named the patient.")
            lines[-1] += " Nothing there is deleted: remove them, or make them again."
            lines += [f"- {run}" for run in self.runs]
        elif self.searched:
            lines.append(f"No run folder in {places} used or named the patient.")
        if self.unread:
            lines.append("These are damaged or cannot be read, so check them yourself:")
            lines += [f"- {path}" for path in self.unread]
        return "\n".join(lines)


@takes(ForgetOptions)
def forget(bank: Bank, options: ForgetOptions) -> RunsReceipt | None:
    """Erase a patient for good. Only keyed hashes stay, so that nothing brings them back unasked.

    `confirm` sees the plan first; if it declines, nothing changes and None is returned. `lift` erases nothing: it
    removes those hashes, so that the patient may be ingested again. A TCGA or CPTAC barcode, or a UUID, is one person,
    who is erased from every cohort.

    `runs` are folders to search for the `train`, `probe` and study folders that used the patient. The `runs` of the
    plan and the receipt give each one's `path`, `kind`, `use` and the `files` that name them. Nothing there is deleted.
    """
    places = [place.expanduser() for place in as_paths(options.runs)]
    if places and options.lift:
        raise UsageError("--lift erases nothing, so there are no runs to list. Leave out --runs.")
    if absent := [place for place in places if not place.is_dir()]:
        raise InputError(f"{absent[0]} is no folder, so nothing was erased. Give --runs the one that holds your runs.")
    search: RunSearch | None = None

    def with_runs(receipt: erasure.Receipt) -> RunsReceipt:
        # The search is made once, for the plan: afterwards the store no longer knows whose a slide was.
        nonlocal search
        if not places:
            return RunsReceipt(**vars(receipt))
        search = search or RunSearch(_withdrawn(bank.snapshot, receipt), places)
        return RunsReceipt(**vars(receipt), searched=places, runs=search.found, unread=search.unread)

    def confirm(plan: erasure.Receipt) -> bool:
        return options.confirm(with_runs(plan))

    cohort = cohort_name(options.cohort)
    patients = as_list(options.patient)
    receipt = erasure.forget(bank, cohort, patients, confirm, lift=options.lift)
    return with_runs(receipt) if receipt else None


def _withdrawn(snapshot: Snapshot, receipt: erasure.Receipt) -> list[Withdrawn]:
    """Whom to search for: the patients in their cohort, and in other cohorts those whose id is one person's."""
    people = list(filter(person, receipt.patients))
    ids = {receipt.cohort: receipt.patients} | {name: [*people, *own] for name, own in receipt.elsewhere.items()}
    return [Withdrawn(snapshot, cohort, patients) for cohort, patients in ids.items()]
