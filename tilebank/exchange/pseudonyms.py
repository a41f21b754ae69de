"""Keyed stand-ins for what an id says: the patient, the slide, the person across cohorts, and the source site."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tilebank.exchange.transfer import Labels
from tilebank.query import people
from tilebank.query.labels.sites import SITE, source_sites
from tilebank.store.records import Slide
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.labels import RECORDS

Slides = Mapping[tuple[str, ...], Slide]  # as they travel, by their keys at home
_SITE_TOKEN = re.compile(r"site-[0-9a-f]{20}")


def pseudonym(key: bytes, *parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), key=key, digest_size=10).hexdigest()


def pseudonymised(snapshot: Snapshot, slides: Slides, key: bytes) -> dict[tuple[str, ...], Slide]:
    """The slides under pseudonyms and without their fingerprints. Those of one person have a token in common."""
    tokens = defaultdict(list)
    for cohort, patient, link in people.links(snapshot).rows():
        tokens[cohort, patient].append(people.PERSON_TOKEN + pseudonym(key, "person", link))
    return {
        place: replace(
            slide,
            patient_id="P" + pseudonym(key, "patient", slide.cohort, slide.patient_id),
            slide_id="S" + pseudonym(key, "slide", slide.cohort, slide.slide_id),
            patient_guessed=False,
            fingerprint=None,
            tokens=sorted({*slide.tokens, *tokens.get((slide.cohort, slide.patient_id), ())}),
        )
        for place, slide in slides.items()
    }


def with_site_tokens(snapshot: Snapshot, labels: Labels, slides: Slides, key: bytes, named_at: str | None) -> Labels:
    """The labels with a token for each barcode's source site.

    A label `site` that was `named_at` a level goes as typed, except where it is that source site.
    """
    if named_at == "tile" or SITE in snapshot.models:
        return labels
    level = named_at or "patient"
    found = {place: (list(names), dict(rows)) for place, (names, rows) in labels.items()}
    for cohort, _, slide_id, source in source_sites(snapshot).rows():
        if slide := slides.get((cohort, slide_id)):
            names, rows = found.setdefault((cohort, level), ([], {}))
            values = rows.get(shared_id := getattr(slide, f"{level}_id"), {})
            if not named_at or values.get(SITE, "").zfill(2) == source:  # a spreadsheet writes 05 as 5
                rows[shared_id] = values | {SITE: f"site-{pseudonym(key, SITE, source)}"}
                names += [] if SITE in names else [SITE]
    return found


def is_site_token(value: str) -> bool:
    return bool(_SITE_TOKEN.fullmatch(value))


def has_site_tokens(share: Snapshot) -> bool:
    records = (record for kind in RECORDS.values() for record in share.find(kind))
    return any(is_site_token(record.values.get(SITE, "")) for record in records)
