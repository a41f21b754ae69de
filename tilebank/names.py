"""How the names that users type become SQL identifiers and file names, and what a barcode says."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import xxhash

from tilebank.errors import InputError

Names = str | Iterable[str]
FilePath = str | os.PathLike[str]
Paths = FilePath | Iterable[FilePath]

# The fixed columns of the SQL tables, which no model or label may shadow.
RESERVED = frozenset({"cohort", "patient_id", "slide_id", "tiling", "x", "y", "path", "mpp", "width", "height"})

# A label value that counts as a number.
NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"

# What a split may call each of its parts.
PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")
BOTH_PARTS = "\t"  # joins the parts of one who is listed in several
MAX_FOLDS = 200

LONGEST_FILE_NAME = 200  # bytes, which leaves room for an extension
TCGA_PATIENT = r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}"
TCGA_SITE = r"(?i)^\s*TCGA[-._]([0-9A-Z]{2})[-._][0-9A-Z]{4}(?:$|[^0-9A-Z])"  # its group is the tissue source site
_TCGA_SLIDE = r"-\d\d[A-Z]?-\d\d-[0-9A-Z]{3}"
BEFORE_UUID = rf"^({TCGA_PATIENT}{_TCGA_SLIDE})[^0-9A-Za-z]"  # its group is the barcode of a longer slide id
_BARCODE = re.compile(rf"({TCGA_PATIENT})(?![0-9A-Za-z])")
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# R and some spreadsheets write a barcode with dots or underscores. CPTAC has two forms: C3L-00001 and 01BR001.
_PERSON = re.compile(
    rf"(TCGA[-._][0-9A-Z]{{2}}[-._][0-9A-Z]{{4}}|C3[LN][-._]\d{{5}}|\d\d(?:BR|CO|LU|OV)\d{{3}})(?![0-9A-Z])|({UUID})$",
    re.IGNORECASE | re.ASCII,
)
# Its group is the sample code of a TCGA or TARGET barcode. One separator throughout: TCGA-AA-0001_11 is a count.
_SAMPLED = "|".join(
    f"TCGA{s}[0-9A-Z]{{2}}{s}[0-9A-Z]{{4}}{s}|TARGET{s}[0-9]{{2}}{s}[0-9A-Z]{{6}}{s}" for s in ("-", "_", r"\.")
)
SAMPLE_CODE = rf"(?i)(?:^|[^0-9A-Z])(?:{_SAMPLED})([0-9]{{2}})[A-Z]?(?:$|[^0-9A-Z])"
SHORTEST_TELLING_ID = 5  # a shorter id may turn up in other text by chance


class Frame(Protocol):
    """A polars or pandas frame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


class Selected(Protocol):
    """A `Cohort`, as far as a command that acts on whole cohorts looks at it."""

    def whole_names(self) -> list[str]: ...


def cohort_names(cohort: Names | Selected) -> tuple[str, ...]:
    """The names of the cohorts that a command acts on as a whole."""
    return split_names(cohort.whole_names() if hasattr(cohort, "whole_names") else cohort)


def cohort_name(cohort: str | Selected) -> str:
    """The name of the one cohort that a command acts on as a whole."""
    return cohort if isinstance(cohort, str) else "+".join(cohort.whole_names())


def identifier(name: str) -> str:
    """A name in lower case, with `_` for anything but letters and digits: `MSIStatus` is `msistatus`."""
    if not any(character.isalnum() for character in name):
        raise InputError(f"{name!r} cannot be a name. Use one with a letter or a digit.")
    return re.sub(r"[\W_]", "_", name.strip().lower())


def model_name(name: str) -> str:
    """The column of a model, however it is spelled: `timm:a.b` is `a_b`."""
    return identifier(re.sub(r"^(timm|hf):", "", name))


def split_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Split names at `+`: `"a+b"` and `["a", "b"]` both give `("a", "b")`."""
    return tuple(part for name in as_list(names) for part in name.split("+"))


def as_list(texts: Names) -> list[str]:
    """One text or several, as a list."""
    return [texts] if isinstance(texts, str) else list(texts)


def as_paths(paths: Paths) -> list[Path]:
    """One path or several, as a list."""
    return [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def file_name(name: str, taken: set[str]) -> str:
    """A safe file name for an id, which differs from those in `taken` in any letter case.

    It has %XX for what a file system or a spreadsheet would misread.
    """
    safe = re.sub(r'[\x00-\x1f/\\:*?"<>|%]|^[.=@+\'-]', lambda match: f"%{ord(match[0]):02X}", name)
    folded = unicodedata.normalize("NFC", safe).casefold()
    if len(safe.encode()) > LONGEST_FILE_NAME or folded in taken:
        start = safe.encode()[: LONGEST_FILE_NAME - 17].decode(errors="ignore")
        safe = f"{start}~{xxhash.xxh3_64_hexdigest(name.encode())}"
    taken.add(folded)
    return safe


def tcga_patient(slide_id: str) -> str | None:
    """The patient in a TCGA slide id: `TCGA-DC-5869` for `TCGA-DC-5869-01Z-00-DX1.<uuid>`."""
    return match[1] if (match := _BARCODE.match(slide_id)) else None


def person(any_id: str) -> str | None:
    """The one person whom an id names in every cohort, or None for an id that only its own cohort explains.

    That is a TCGA or CPTAC barcode, of a patient, a sample or a slide, or a UUID, in any letter case:
    `tcga-dc-5869-01A` gives `TCGA-DC-5869`. Two hospitals may both have a patient `1`, so that gives None.
    """
    if not (match := _PERSON.match(any_id.strip())):
        return None
    return re.sub(r"[._]", "-", match[1].upper()) if match[1] else match[2].lower()


def without_uuid(slide_id: str) -> str:
    """A TCGA slide id without its UUID:

    `TCGA-DC-5869-01Z-00-DX1` for `TCGA-DC-5869-01Z-00-DX1.<uuid>`. Other ids stay as they are.
    """
    return match[1] if (match := re.match(BEFORE_UUID, slide_id)) else slide_id
