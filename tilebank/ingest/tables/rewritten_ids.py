"""Finding the ids again that pandas or a spreadsheet has rewritten as numbers, such as `007` as `7`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from decimal import Context, Decimal

from tilebank.errors import count, listing
from tilebank.output.progress import log

_NUMBER = re.compile(r"(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][+-]?\d{1,3})?", re.ASCII)
_MARK = r"[,.' \N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}]"
# What programs write. A leading zero, or an E without a sign, shows that the id is still as it was typed.
_WRITTEN = re.compile(r"(0|[1-9]\d{0,39})([.,]\d{1,40})?", re.ASCII)
_SCIENTIFIC = re.compile(r"[1-9]([.,]\d{1,20})?[eE][+-]\d{1,3}", re.ASCII)
_GROUPED = re.compile(rf"([1-9]\d{{0,2}}(?P<mark>{_MARK})\d{{3}}(?:(?P=mark)\d{{3}}){{0,12}})([.,]00?)?", re.ASCII)
SPREADSHEET_DIGITS = 15  # it writes zeros for any further ones


class NumberIds:
    """Stored ids, by the numbers that they would be read as."""

    def __init__(self, known: Collection[str]) -> None:
        self.known = set(known)
        self._numbers = {name: Decimal(name) for name in self.known if _NUMBER.fullmatch(name)}
        self._rounded: dict[int | None, dict[Decimal, set[str]]] = {}

    def match(self, entries: Iterable[str | None]) -> tuple[dict[str, str], dict[str, list[str]]]:
        """The stored id of each rewritten entry that can mean only one, and the ids that each other one could mean."""
        if not self._numbers:
            return {}, {}
        rows = Counter(entry for entry in entries if entry)
        meant = {entry: self._meanings(entry) for entry in rows if entry not in self.known}
        claims = Counter(name for names in meant.values() for name in names)
        matched, doubtful = {}, {}
        for entry, names in meant.items():
            # Digits that were rounded away may have told the ids of several rows apart.
            is_shared = rows[entry] > 1 and _SCIENTIFIC.fullmatch(entry) and self._is_rounded(entry, names)
            if len(names) == 1 and claims[names[0]] == 1 and names[0] not in rows and not is_shared:
                matched[entry] = names[0]
            elif names:
                doubtful[entry] = names
        return matched, doubtful

    def _is_rounded(self, entry: str, names: list[str]) -> bool:
        return any(self._numbers[name] != Decimal(entry.replace(",", ".")) for name in names)

    def _meanings(self, entry: str) -> list[str]:
        names: set[str] = set()
        if _SCIENTIFIC.fullmatch(entry):
            number = Decimal(entry.replace(",", "."))
            digits = max(len(number.as_tuple().digits), 3)  # 1.20E+04 is a spreadsheet's shortest
            names |= self._at(number, min(digits, SPREADSHEET_DIGITS))
        if _WRITTEN.fullmatch(entry):
            number = Decimal(entry.replace(",", "."))
            names |= self._at(number, None)
            if number.adjusted() >= SPREADSHEET_DIGITS and re.fullmatch(r"\d{15}0+|\d+\.0", entry):
                names |= self._at(number, SPREADSHEET_DIGITS)
        if grouped := _GROUPED.fullmatch(entry):
            names |= self._at(Decimal(re.sub(r"\D", "", grouped[1])), None)
        return sorted(names)

    def _at(self, number: Decimal, digits: int | None) -> set[str]:
        """The ids that are this number, or that become it when they are rounded or cut to so many digits."""
        if digits not in self._rounded:
            index = self._rounded[digits] = defaultdict(set)
            ways = ["ROUND_HALF_UP", "ROUND_DOWN"] if digits == SPREADSHEET_DIGITS else ["ROUND_HALF_UP"]
            for way in ways:
                context = Context(digits or 100, way)
                for name, value in self._numbers.items():
                    index[context.plus(value)].add(name)
        return self._rounded[digits].get(Context(digits or 100).plus(number), set())


def restore_ids(entries: Iterable[str | None], known: Collection[str], source: str) -> dict[str, str]:
    """The id among `known` for each entry that was rewritten as a number and can mean no other. Says what it did."""
    matched, doubtful = NumberIds(known).match(entries)
    if matched:
        pairs = listing((f"{entry} as {name}" for entry, name in matched.items()), 3)
        log.warning(f"{source} has {count(len(matched), 'id')} rewritten as a number. Reading {pairs}.")
    if doubtful:
        pairs = listing((f"{entry} ({listing(names, 3)})" for entry, names in doubtful.items()), 3)
        log.warning(
            f"{source} has {count(len(doubtful), 'id')} that may be rewritten as a number, left unmatched since more "
            f"than one id or row could be meant: {pairs}. Save that column as text."
        )
    return matched
