"""Keeping the vectors of different encoders apart, as far as their names and proofs tell."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilebank.errors import ConflictError, listing
from tilebank.ingest.importers.failures import recording_failure
from tilebank.ingest.importers.planning import ImportJob, ImportRequest
from tilebank.store.records import Vectors
from tilebank.store.snapshot import Snapshot


class _Maker(NamedTuple):
    name: str | None
    proof: str | None  # the hash of the recipe that was proven

    @classmethod
    def of(cls, provenance: Mapping[str, Any]) -> "_Maker":
        return cls(provenance.get("encoder"), provenance.get("proven"))


def require_one_encoder(snapshot: Snapshot, request: ImportRequest, jobs: Sequence[ImportJob]) -> None:
    """Refuse files whose encoder is not that of the model. Only unproven files can join those of an unknown one."""
    proven = {(request.cohort, job.slide.slide_id): job for job in jobs if "proven" in job.provenance}
    held = {
        _Maker.of(vectors.provenance)
        for vectors in snapshot.find(Vectors, model=request.model)
        if not _is_covered(snapshot, vectors, proven.get((vectors.cohort, vectors.slide_id)), request.replace)
    }
    names = {maker.name for maker in held} - {None}
    proofs = {maker.proof for maker in held} - {None}
    for name, proof in {_Maker.of(job.provenance) for job in jobs if proven or not job.is_stored}:
        if proof and proofs - {proof}:
            raise other_maker(request.model, f"the proven weights of {listing(names)}")
        if proof and _Maker(None, None) in held:
            raise other_maker(request.model, "an unknown encoder")
        if proofs and not name:
            advice = "Prove it with --encoder and --slides, or use another --model"
            raise other_maker(request.model, f"the proven encoder {listing(names)}", advice)
        if name and names and name not in names and proof not in proofs:
            raise other_maker(request.model, f"the encoder {listing(names)}")


def other_maker(model: str, maker: str, advice: str = "Use another --model") -> ConflictError:
    """The error for files that may come from another encoder than the model's."""
    return ConflictError(f"The model {model!r} has {maker}, and nothing shows that these files do. {advice}.")


def _is_covered(snapshot: Snapshot, held: Vectors, job: ImportJob | None, replacing: bool) -> bool:
    """Whether a proven file will replace these stored vectors, or is what they were imported from without a proof."""
    if job is None:
        return False
    if replacing and held.tiling in (job.tiling.tiling, *job.outdated):
        return True
    if "proven" in held.provenance:
        return False
    if held.provenance.get("source") == job.provenance["source"]:
        return True
    with recording_failure({}, job.features.label):
        stored = snapshot.read(held)[:, 0]  # in another order of rows
        return np.array_equal(np.sort(stored), np.sort(job.features.vectors()[:, 0].astype(stored.dtype)))
    return False
